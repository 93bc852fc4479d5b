"""The three APIs, through their makers' own clients."""

import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from hybridrl import Episode
from hybridrl.tasks.agents import server
from tests.tasks.agents.scripted import PARAMETERS, TOOL, Scripted, assistant, user
from tests.tasks.environments.scripts import hermes

CALLING = f"<think>\nthink\n</think>\n\nthe two\n{hermes('look', b='th', a=1)}\n{hermes('look')}"
SCRIPT = CALLING, "<think>\nso\n</think>\n\nthat"
GOES_ON = (
    "<|im_end|>\n<|im_start|>user\n<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n"
    "</tool_response><|im_end|>\n<|im_start|>assistant\n"
)
streaming = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


def assert_one_exact_branch(endpoint, usages):
    endpoint.assert_exact()
    (text,) = endpoint.texts()
    assert "Be brief." in text and '"description": "Look it up."' in text
    assert text.endswith(f"assistant\n{CALLING}{GOES_ON}{SCRIPT[1]}<|im_end|>")
    assert usages == [tuple(map(len, each)) for each in endpoint.sampled]


@streaming
def test_chat_completions_with_parallel_calls_and_reasoning(streams):
    def ask():
        settings = {
            "model": "x",
            "messages": messages,
            "tools": [{"type": "function", "function": TOOL}],
        }
        if not streams:
            return endpoint.openai.chat.completions.create(**settings)
        options = {"stream_options": {"include_usage": True}}
        with endpoint.openai.chat.completions.stream(**settings, **options) as stream:
            return stream.get_final_completion()

    with Scripted(*SCRIPT) as endpoint:
        messages = [{"role": "developer", "content": "Be brief."}, user("Why?")]
        (choice,) = (first := ask()).choices
        said, (one, two) = choice.message, choice.message.tool_calls
        assert (said.content, said.reasoning_content) == ("the two", "think")
        assert choice.finish_reason == "tool_calls" and one.id != two.id
        assert json.loads(one.function.arguments) == {"a": 1, "b": "th"}
        # It drops the reasoning, writes the arguments anew, and answers in another order.
        again = [
            {"id": x.id, "function": {"name": "look", "arguments": text}}
            for x, text in ((one, '{"a":1.0,"b":"t\\u0068"}'), (two, ""))
        ]
        messages += [assistant([{"type": "text", "text": " the two\n"}]) | {"tool_calls": again}]
        messages += [
            {"role": "tool", "tool_call_id": x.id, "content": y}
            for x, y in ((two, "two"), (one, "one"))
        ]
        (choice,) = (second := ask()).choices
        assert (choice.message.content, choice.finish_reason) == ("that", "stop")
        usages = [(x.usage.prompt_tokens, x.usage.completion_tokens) for x in (first, second)]
        assert_one_exact_branch(endpoint, usages)


@streaming
@pytest.mark.parametrize("history", ["sent", "by id", "by reference"])
def test_responses_with_parallel_calls_and_reasoning(streams, history):
    def ask(**settings):
        tools = [{"type": "function", **TOOL}]
        settings |= {"model": "x", "instructions": "Be brief.", "tools": tools}
        if not streams:
            return endpoint.openai.responses.create(**settings)
        with endpoint.openai.responses.stream(**settings) as stream:
            deltas = [x.delta for x in stream if x.type == "response.output_text.delta"]
            assert "".join(deltas) == stream.get_final_response().output_text
            return stream.get_final_response()

    with Scripted(*SCRIPT) as endpoint:
        first = ask(input="Why?")
        openai.types.responses.Response.model_validate(first.model_dump(warnings=False))
        thought, _, one, two = first.output
        assert (thought.content[0].text, first.output_text) == ("think", "the two")
        assert json.loads(one.arguments) == {"a": 1, "b": "th"}
        results = [
            {"type": "function_call_output", "call_id": x.call_id, "output": y}
            for x, y in ((one, "one"), (two, "two"))
        ]
        if history == "by id":
            second = ask(input=results, previous_response_id=first.id)
        else:
            items = first.output if history == "sent" else [{"id": x.id} for x in first.output]
            second = ask(input=[user("Why?"), *items, *results])
        assert (second.output_text, second.status) == ("that", "completed")
        usages = [(x.usage.input_tokens, x.usage.output_tokens) for x in (first, second)]
        assert_one_exact_branch(endpoint, usages)


@streaming
@pytest.mark.parametrize("thinks", [False, True])
def test_messages_with_parallel_calls_and_thinking(streams, thinks):
    tool = {"name": "look", "description": TOOL["description"], "input_schema": PARAMETERS}
    settings = {"model": "x", "system": "Be brief.", "tools": [tool], "messages": [user("Why?")]}
    settings |= {"thinking": {"type": "adaptive"}} if thinks else {}

    def ask():
        if not streams:
            return endpoint.anthropic.messages.create(**settings, max_tokens=999)
        with endpoint.anthropic.messages.stream(**settings, max_tokens=999) as stream:
            return stream.get_final_message()

    with Scripted(*SCRIPT) as endpoint:
        counted = endpoint.anthropic.messages.count_tokens(**settings)
        *thoughts, said, one, two = (first := ask()).content
        assert [x.thinking for x in thoughts] == ["think"] * thinks
        assert (said.text, one.input, first.stop_reason) == (
            "the two",
            {"a": 1, "b": "th"},
            "tool_use",
        )
        results = [
            {"type": "tool_result", "tool_use_id": x.id, "content": y}
            for x, y in ((one, "one"), (two, "two"))
        ]
        settings["messages"] += [assistant(first.content), user(results)]
        second = ask()
        assert (second.content[-1].text, second.stop_reason) == ("that", "end_turn")
        assert counted.input_tokens == first.usage.input_tokens
        usages = [(x.usage.input_tokens, x.usage.output_tokens) for x in (first, second)]
        assert_one_exact_branch(endpoint, usages)


def test_a_custom_tool_takes_free_text():
    with Scripted(hermes("patch", input="*** a"), "done") as endpoint:
        settings = {"model": "x", "tools": [{"type": "custom", "name": "patch"}]}
        (call,) = endpoint.openai.responses.create(input="Go.", **settings).output
        assert (call.type, call.input) == ("custom_tool_call", "*** a")
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
        endpoint.openai.responses.create(input=[user("Go."), call, result], **settings)
        assert len(endpoint.texts()) == 1


def test_a_namespaces_tools_are_offered_and_a_hosted_one_is_not():
    tools = [
        {"type": "namespace", "name": "mcp", "tools": [{"type": "function", **TOOL}]},
        {"type": "web_search"},
    ]
    with Scripted(hermes("look")) as endpoint:
        (call,) = endpoint.openai.responses.create(model="x", input="Go.", tools=tools).output
        assert (call.namespace, call.name) == ("mcp", "look")
        assert "web_search" not in endpoint.texts()[0]
        assert endpoint.access.session.ignored == {"the tool web_search"}


def test_each_api_says_why_a_reply_ended():
    with Scripted(*["one END two"] * 6) as endpoint:
        chat = [
            endpoint.ask([user("a")], **x).choices[0] for x in ({"stop": "END"}, {"max_tokens": 2})
        ]
        assert [(x.message.content, x.finish_reason) for x in chat] == [
            ("one ", "stop"),
            ("on", "length"),
        ]
        settings = {"model": "x", "messages": [user("a")], "stop_sequences": ["two", "END"]}
        said = [endpoint.anthropic.messages.create(**settings, max_tokens=n) for n in (99, 2)]
        assert [(x.content[0].text, x.stop_reason, x.stop_sequence) for x in said] == [
            ("one ", "stop_sequence", "END"),
            ("on", "max_tokens", None),
        ]
        cut = endpoint.openai.responses.create(model="x", input="a", max_output_tokens=2)
        assert (cut.output_text, cut.incomplete_details.reason) == ("on", "max_output_tokens")
        assert endpoint.episode.finish_reason == "stop", "the agent's own limit cuts nothing off"
        endpoint.assert_exact()


def test_a_reply_is_cut_where_the_context_ends():
    with Scripted("x" * 99, context=40) as endpoint:
        assert endpoint.ask([user("a")]).usage.total_tokens == 40
        assert endpoint.episode.finish_reason == "length"


@pytest.mark.parametrize(
    ("choice", "count"), [({"tool_choice": "none"}, 0), ({"parallel_tool_calls": False}, 1)]
)
def test_a_client_may_take_fewer_tool_calls(choice, count):
    with Scripted(CALLING) as endpoint:
        said = endpoint.ask([user("a")], tools=[{"type": "function", "function": TOOL}], **choice)
        assert len(said.choices[0].message.tool_calls or ()) == count


def test_both_clients_list_the_model_whichever_base_url_they_have():
    with Scripted() as endpoint:
        with_v1 = endpoint.anthropic.with_options(base_url=f"{endpoint.access.url}/v1")
        for client in (endpoint.openai, endpoint.anthropic, with_v1):
            assert [each.id for each in client.models.list()] == ["tiny"]
            assert client.models.retrieve("gpt-5").id == "gpt-5"


def test_only_the_episodes_own_key_is_taken_and_only_while_it_runs():
    with Scripted("a") as endpoint:
        for key in ("", "wrong", endpoint.another(Episode.of([1])).key):
            with pytest.raises(openai.AuthenticationError) as caught:
                endpoint.ask([user("a")], extra_headers={"Authorization": f"Bearer {key}".strip()})
            assert caught.value.code == "invalid_api_key"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            endpoint.anthropic.with_options(api_key="wrong").models.list()
        with endpoint.server.serving(endpoint.access.session) as ended:
            late = endpoint.openai.with_options(base_url=f"{ended.url}/v1", api_key=ended.key)
            late.models.list()
        with pytest.raises(openai.AuthenticationError):
            late.models.list()
        assert endpoint.access.url.startswith("http://127.0.0.1:") and not endpoint.sampled


@pytest.mark.parametrize("characters", [5000, 5_000_000])
def test_a_context_that_is_too_long_gets_each_apis_own_error(characters):
    with Scripted("a") as endpoint:
        messages = [user("x" * characters)]
        for ask in (
            lambda: endpoint.ask(messages, stream=True),
            lambda: endpoint.openai.responses.create(model="x", input=messages),
        ):
            with pytest.raises(openai.BadRequestError, match="context length is 4000") as caught:
                ask()
            assert caught.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > "):
            endpoint.anthropic.messages.create(model="x", messages=messages, max_tokens=1)
        assert endpoint.ask([user("a")]).choices[0].message.content == "a"
        assert endpoint.episode.refused_calls == 3


def post(endpoint, path, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(
        f"{endpoint.access.url}/v1/{path}", data, {"x-api-key": endpoint.access.key}
    )
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    return caught.value.status, json.load(caught.value)


def test_bad_requests_get_a_4xx_that_names_the_cause(monkeypatch):
    monkeypatch.setattr(server, "LARGEST_REQUEST_BYTES", 2**20)
    chat, asked = "chat/completions", {"messages": [user("a")]}
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/cat.png"}}
    cases = [
        (chat, b"{", 400, "Invalid JSON"),
        (chat, b"[" * 10**5, 400, "Invalid JSON"),
        (chat, b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (chat, {}, 400, "messages: Field required"),
        (chat, {"messages": []}, 400, "at least 1"),
        (chat, {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
        (chat, {"messages": [user([image])]}, 400, "reads no URL or file"),
        ("responses", {"input": [user([{"type": "input_image", "file_id": "a"}])]}, 400, "inline"),
        (chat, {"messages": [user([image | {"image_url": "data:,AAAA"}])]}, 400, "no image"),
        (chat, {"messages": [user(f"<image 9999x9999 {'0' * 24}>")]}, 400, "no such image"),
        (chat, {"messages": [user([{"type": "input_audio"}])]}, 400, "messages.0.content.0.type"),
        (chat, asked | {"max_tokens": 0}, 400, "max_tokens"),
        (chat, asked | {"n": 21}, 400, "environment.max_calls=20"),
        (chat, asked | {"tools": [{"type": "function"}]}, 400, "tools.0.function"),
        (chat, {"messages": [user("a")] * 5000}, 400, "context length"),
        (chat, b" " * 2**21, 413, "at most 1 MiB"),
        ("responses", {"input": []}, 400, "empty"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "resp_1"),
        (chat, asked | {"functions": []}, 400, "functions: [] is not supported"),
        ("responses", {"input": [{"type": "computer_call"}]}, 400, "computer_call"),
        ("messages", {"messages": [user([{"type": "image"}])]}, 400, "image"),
        ("messages", {"messages": [user([{"type": "thinking"}])]}, 400, "role 'user'"),
        ("embeddings", {}, 404, "/v1/embeddings"),
    ]
    with Scripted("fine") as endpoint:
        for path, body, status, words in cases:
            found, said = post(endpoint, path, body)
            assert found == status and words in said["error"]["message"]
            assert ("type" in said) == (path == "messages")
        assert endpoint.ask([user("a")]).choices[0].message.content == "fine"
        endpoint.assert_exact()


@streaming
def test_a_wait_that_is_longer_than_a_clients_time_out_fails_nothing(streams):
    with Scripted("a", wait_s=1.5) as endpoint:
        client = endpoint.openai.with_options(timeout=1, max_retries=0)
        said = client.chat.completions.create(model="x", messages=[user("a")], stream=streams)
        assert (next(said).choices[0].delta if streams else said.choices[0].message).content == "a"


@pytest.mark.parametrize("says_so", [True, False])
def test_a_retry_gets_the_first_attempts_reply_and_makes_no_branch(says_so, monkeypatch):
    monkeypatch.setattr(server, "_silence_s", lambda _: 60)
    with Scripted("a", "b", wait_s=0.9) as endpoint:
        headers = {} if says_so else {"x-stainless-retry-count": "0"}
        client = endpoint.openai.with_options(timeout=0.2, max_retries=9, default_headers=headers)
        said = client.chat.completions.create(model="x", messages=[user("a")])
        assert said.choices[0].message.content == "a" and endpoint.script == ["b"]
        assert len(endpoint.episode.calls) == 1


def test_a_retry_of_a_reply_that_was_lost_on_its_way_gets_it_again():
    with Scripted("a", "b") as endpoint:
        said = [
            endpoint.ask([user("a")], extra_headers={"x-stainless-retry-count": n}) for n in "010"
        ]
        assert [each.choices[0].message.content for each in said] == ["a", "a", "b"]
        assert len(endpoint.episode.calls) == 2


def test_a_reply_that_nobody_waited_for_is_not_trained():
    with Scripted("lost", "kept", wait_s=0.2) as endpoint:
        endpoint.holds_replies = True
        with pytest.raises(openai.APITimeoutError):
            hasty = endpoint.openai.with_options(timeout=0.05, max_retries=0)
            hasty.chat.completions.create(model="x", messages=[user("a")])
        endpoint.holds_replies = False
        endpoint.ask([user("b")])
        assert [each["text"] for each in endpoint.episode.calls] == ["kept"]


def test_equal_calls_at_once_are_samples_of_their_own():
    with Scripted(*["same"] * 3, "other", "more", wait_s=0.1) as endpoint:
        with ThreadPoolExecutor() as threads:
            said = list(threads.map(endpoint.ask, [[user("a")]] * 3))
        assert len({each.id for each in said}) == 3
        both = endpoint.ask([user("a")], n=2)
        assert [each.message.content for each in both.choices] == ["other", "more"]
        assert both.usage.completion_tokens == len("other.more.")
        assert len(endpoint.texts()) == 5
        endpoint.assert_exact()
