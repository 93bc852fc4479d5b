"""Rows with images: their layouts, how the images are decoded, and what is refused."""

import base64
import io
import json
import re

import datasets
import numpy as np
import PIL.Image
import pytest
from PIL import ImageCms

from hybridrl.backends.hf.meta_model import ModelSource
from hybridrl.backends.hf.tokenizer import load_tokenizer
from hybridrl.backends.hf.vision import vision_of
from hybridrl.core import images
from hybridrl.core.config.data import DataSettings
from hybridrl.core.errors import InputError
from hybridrl.tasks.data import load_prompts
from tests import seeing, tiny
from tests.seeing import noise
from tests.tasks.data.sources import FORMATS, saved

FIRST, SECOND = noise(1), noise(2, (96, 64))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


URL = f"data:image/png;base64,{base64.b64encode(file_of(FIRST)).decode()}"


def seen_by(folder, max_pixels=None):
    return vision_of(ModelSource(folder).config(), folder, max_pixels, False)


@pytest.fixture
def loaded(vision_model, tmp_path):
    FIRST.save(tmp_path / "first.png")
    SECOND.save(tmp_path / "second.png")

    def load(source, name="rows.jsonl", **keys):
        source = saved(source, tmp_path / name) if name else source
        tokenizer, vision = load_tokenizer(vision_model(), False), seen_by(vision_model())
        return load_prompts(DataSettings(train=source, **keys), tokenizer, 0, vision=vision)

    return load


def assert_as_the_processor(prompts, folder, *content):
    parts = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in content
    ]
    expected = seeing.processor_of(folder).apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        add_special_tokens=False,
    )
    prompt = next(prompts.rows_in_use())[0]
    assert prompt.tokens == list(expected[0])
    wanted = [each.tobytes() for each in content if not isinstance(each, str)]
    assert [span.image.open().tobytes() for span in prompt.images] == wanted
    assert all(isinstance(span.image.source, str) for span in prompt.images)


def user(*content):
    return [{"role": "user", "content": list(content)}]


A, B = ({"type": "text", "text": text} for text in "ab")
LAYOUTS = {
    "verl": {
        "prompt": [{"role": "user", "content": "a<image>b"}],
        "images": [{"bytes": file_of(FIRST), "path": None}],
    },
    "verl's other form": {"prompt": "a<image>b", "images": [{"image": "file://first.png"}]},
    "TRL": {"prompt": user(A, {"type": "image"}, B), "images": ["first.png"]},
    "LLaVA": {"conversations": [{"from": "human", "value": "a<image>b"}], "image": "first.png"},
    "LlamaFactory": {"instruction": "a<image>b", "input": "", "images": ["first.png"]},
    "OpenAI": {"messages": user(A, {"type": "image_url", "image_url": {"url": URL}}, B)},
    "transformers": {"messages": user(A, {"type": "image", "path": "first.png"}, B)},
    "image folder": {"prompt": "a<image>b", "file_name": "first.png"},
    "Qwen's mark": {
        "prompt": "a<|vision_start|><|image_pad|><|vision_end|>b",
        "image": "first.png",
    },
    "base64": {"prompt": "a<image>b", "image": URL.partition(",")[2], "image_id": 7},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_processors_tokens(layout, loaded, vision_model):
    prompts = loaded([LAYOUTS[layout]], "rows.parquet")
    assert_as_the_processor(prompts, vision_model(), "a", FIRST, "b")


@pytest.mark.parametrize("name", FORMATS)
def test_images_without_marks_open_the_question_in_any_format(name, loaded, vision_model):
    prompts = loaded([{"prompt": "a", "images": ["first.png", "second.png"]}], f"rows.{name}")
    assert_as_the_processor(prompts, vision_model(), FIRST, SECOND, "a")


def test_rows_from_python_and_a_data_sets_own_type(loaded, vision_model, tmp_path):
    rows = [{"prompt": "a", "picture": FIRST}]
    own = datasets.Dataset.from_list(rows)
    own.save_to_disk(tmp_path / "saved")
    own.to_parquet(tmp_path / "own.parquet")
    for source in (rows, own, tmp_path / "saved", tmp_path / "own.parquet"):
        prompts = loaded(source, None, columns={"images": "picture"})
        assert_as_the_processor(prompts, vision_model(), FIRST, "a")


def test_rows_that_only_their_images_tell_apart_are_held_out_apart(loaded):
    rows = [{"prompt": "a", "images": [file_of(noise(seed))]} for seed in range(10)]
    prompts = loaded(rows, "rows.parquet", eval_fraction=0.3)
    assert (prompts.train.epoch_size, len(prompts.eval["held_out"])) == (7, 3)


def test_a_template_that_takes_no_parts_gets_the_token_in_its_text(loaded, vision_model):
    prompts = loaded([LAYOUTS["TRL"]], chat_template=tiny.TEMPLATE)
    assert_as_the_processor(prompts, vision_model(), "a", FIRST, "b")


def test_a_placeholder_in_the_text_stands_for_no_image(loaded):
    (prompt, _), *_ = loaded(
        [{"prompt": "<|image_pad|><image>", "image": "first.png"}]
    ).rows_in_use()
    ((_, start, end),) = prompt.images
    assert prompt.tokens.count(seeing.PLACEHOLDER) == end - start


@pytest.mark.parametrize("family", ["SmolVLM", "Qwen3-VL"])
@pytest.mark.parametrize("max_pixels", [None, 4096])
def test_sizes_that_share_an_expansion_have_the_same_one(family, max_pixels, vision_model):
    vision = seen_by(vision_model(family), max_pixels)
    for width, height in np.random.default_rng(0).integers(8, 300, (60, 2)).tolist():
        found = vision.processor()([[noise(0, (width, height))]], [vision.token])["input_ids"][0]
        assert list(found) == vision.processor().tokenizer.encode(vision.expansion(width, height))


def rotated():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return file_of(FIRST.transpose(PIL.Image.Transpose.ROTATE_90), exif=exif), FIRST


def plain(colour):
    return PIL.Image.new("RGB", (8, 8), colour)


def palette():
    image = PIL.Image.new("P", (8, 8), 1)
    image.putpalette([255, 0, 0, 0, 0, 0])
    return file_of(image, transparency=1), plain("white")


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
VIEWED = {
    "rotation": rotated(),
    "transparency": (file_of(PIL.Image.new("RGBA", (8, 8), (0, 0, 0, 0))), plain("white")),
    "half transparent grey": (file_of(PIL.Image.new("LA", (8, 8), (0, 128))), plain((127,) * 3)),
    "a transparent palette entry": palette(),
    "16 bits": (file_of(PIL.Image.new("I;16", (8, 8), 257 * 100)), plain((100,) * 3)),
    "CMYK": (file_of(PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), plain("red")),
    "a profile": (file_of(plain("red"), icc_profile=SRGB), plain("red")),
    "a broken profile": (file_of(plain("red"), icc_profile=b"junk" * 40), plain("red")),
    "frames": (
        file_of(plain("red"), "GIF", append_images=[plain("blue")], save_all=True),
        plain("red"),
    ),
}


@pytest.mark.parametrize("kind", VIEWED)
def test_an_image_is_decoded_as_a_viewer_shows_it(kind):
    data, expected = VIEWED[kind]
    image = images.ImageRef.of(data)
    assert (image.width, image.height) == expected.size
    assert np.abs(np.array(image.open(), int) - np.array(expected)).max() <= 2


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"images": ["gone.png"]}, "image 1 (gone.png): No such file"),
        ({"images": ["first.png", "rows.jsonl"]}, "image 2 (rows.jsonl): it is no image"),
        ({"images": ["cut.png"]}, "it is a broken image"),
        ({"images": ["huge.png"]}, "over 50,000,000 pixels"),
        ({"images": ["thin.png"]}, "takes no image of 900x2"),
        ({"images": ["http://127.0.0.1/a.png"]}, "no URL is fetched"),
        ({"images": ["data:image/png;base64,A"]}, "not valid base64"),
        (
            {"prompt": "<image><image>", "images": ["first.png"]},
            "1, and their places in the messages 2",
        ),
        (
            {"prompt": "<image>", "images": ["first.png"] * 2},
            "2, and their places in the messages 1",
        ),
        ({"prompt": "<image>", "images": []}, "0, and their places in the messages 1"),
        ({"prompt": user({"type": "image"}, A)}, "0, and their places in the messages 1"),
        ({"prompt": f"<image 9x9 {'0' * 24}>", "images": []}, "no such image"),
        ({"prompt": user({"type": "video", "video": "a.mp4"})}, "only text and images"),
        ({"images": ["first.png"], "videos": ["a.mp4"]}, "video or sound"),
        ({"prompt": "<image>"}, "the row has no images"),
        ({"image": "first.png", "image_2": "second.png"}, "would not see this image"),
        ({"audio": "a.wav"}, "video or sound"),
        ({"image_2": "first.png"}, "data.columns.images=image_2"),
    ],
)
def test_a_faulty_row_is_refused_by_its_number(cells, words, loaded, tmp_path):
    (tmp_path / "cut.png").write_bytes(file_of(FIRST)[:-200])
    PIL.Image.new("RGB", (900, 2)).save(tmp_path / "thin.png")
    if "huge" in json.dumps(cells):
        PIL.Image.new("1", (8000, 8000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=rf"rows.jsonl, row 2\b.*{re.escape(words)}"):
        loaded([{"prompt": "a"}, {"prompt": "a", **cells}, LAYOUTS["TRL"]])


def test_a_cell_that_is_no_image_is_refused_if_another_rows_is_one(loaded):
    rows = [{"prompt": "a", "image": name} for name in ("gone", "first.png")]
    for ordered, number in ((rows, 1), (rows[::-1], 2)):
        with pytest.raises(InputError, match=rf"row {number}\b.*\(gone\): No such file"):
            loaded(ordered)


def test_hidden_images_leave_the_text(loaded):
    ((prompt, _),) = loaded([LAYOUTS["TRL"]], hide=["images"]).rows_in_use()
    assert prompt.messages[0]["content"] == "ab" and not prompt.images


def test_in_a_source_of_text_a_rare_mark_and_a_description_are_text(loaded):
    rows = [{"prompt": "<image>"}, {"prompt": "a", "image": "a cat " * 99}, {"prompt": "b"}]
    assert loaded(rows).train.epoch_size == 3
    with pytest.raises(InputError, match=r"data\.columns\.images=NAME"):
        loaded([{"prompt": "<image>", "figure": "first.png"}])


def test_an_image_that_changes_under_a_run_is_noticed(loaded, tmp_path):
    ((prompt, _),) = loaded([LAYOUTS["TRL"]]).rows_in_use()
    SECOND.save(tmp_path / "first.png")
    with pytest.raises(InputError, match=r"first\.png has changed"):
        prompt.images[0].image.open()
