"""A user's agent and environment that show the model images."""

import base64
import io

import openai
import PIL.Image

import hybridrl


def plain(colour):
    return PIL.Image.new("RGB", (64, 64), colour)


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def shows(base_url, api_key, prompt, images, api):
    """Ask with the row's image, and then go on in two ways that only a tool's image tells apart."""
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    call = {"name": "look", "arguments": "{}"}

    def chat(colour):
        url = {"url": f"data:image/png;base64,{encoded(plain(colour))}"}
        later = {"role": "user", "content": [{"type": "image_url", "image_url": url}]}
        messages = [*prompt, {"role": "assistant", "content": first}, later]
        return client.chat.completions.create(model="x", messages=messages)

    def responses(colour):
        image = {"type": "input_image", "image_url": f"data:;base64,{encoded(plain(colour))}"}
        items = [
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": [image]},
        ]
        return client.responses.create(model="x", input=items, previous_response_id=first)

    def block(image):
        source = {"type": "base64", "media_type": "image/png", "data": encoded(image)}
        return {"type": "image", "source": source}

    def messages(colour):
        used = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block(plain(colour))]}
        turns = [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
        return client.messages.create(model="x", messages=asked + turns, max_tokens=4)

    if api == "chat":
        first = (
            client.chat.completions.create(model="x", messages=prompt).choices[0].message.content
        )
    elif api == "responses":
        image = {"type": "input_image", "image_url": prompt[0]["content"][0]["image_url"]["url"]}
        first = client.responses.create(model="x", input=[{"role": "user", "content": [image]}]).id
    else:
        import anthropic

        client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key=api_key)
        asked = [{"role": "user", "content": [block(images[0])]}]
        client.messages.create(model="x", messages=asked, max_tokens=4)
    for colour in ("red", "blue"):
        {"chat": chat, "responses": responses, "messages": messages}[api](colour)


class Gallery(hybridrl.Environment):
    async def reset(self, row, seed):
        return plain("red")

    async def step(self, text):
        return hybridrl.Feedback(["a", plain("blue"), f"<image 9999x9999 {'0' * 24}>"])


def look() -> PIL.Image.Image:
    """Take a photo."""
    return plain("green")


def crop(height: int) -> PIL.Image.Image:
    """Cut out the top of a wide photo."""
    return PIL.Image.new("RGB", (900, height))


class Cropping(hybridrl.Environment):
    async def reset(self, row, seed):
        return crop(row["height"])

    async def step(self, text):
        return hybridrl.Feedback()
