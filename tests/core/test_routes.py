import pickle

import numpy as np

from hybridrl.core.batch import Batch, without_routes
from hybridrl.core.episode import Episode
from hybridrl.core.routes import add_routes, share_prompt_routes


def sampled(expert, version=0, prompt=4, layers=1):
    episode = Episode.of(range(prompt))
    episode.add_sampled([7, 8], [-1, -1], version)
    add_routes(episode, np.full((prompt + 1, layers, 1), expert))
    return episode


def experts(episode):
    runs = sorted(episode.model_inputs["routes"].items())
    assert [at for at, _ in runs] == [0, *np.cumsum([len(run) for _, run in runs[:-1]])]
    return np.concatenate([run for _, run in runs]).flatten().tolist()


def test_samples_under_the_same_weights_share_the_routes_of_all_but_the_prompts_last_token():
    group = [sampled(1), sampled(2), sampled(3, version=1), sampled(256, version=1)]
    share_prompt_routes(group)
    expected = [[1] * 5, [1, 1, 1, 2, 2], [3] * 5, [3, 3, 3, 256, 256]]
    assert list(map(experts, group)) == expected


def test_episodes_with_other_prompts_keep_their_own_routes():
    group = [sampled(1), sampled(2)]
    group[1].tokens[1] = 9
    share_prompt_routes(group)
    assert list(map(experts, group)) == [[1] * 5, [2] * 5]


def test_a_prompts_routes_travel_once_and_take_a_byte_each():
    group = [sampled(255, prompt=100, layers=1000) for _ in range(8)]
    share_prompt_routes(group)
    assert 115_000 < len(pickle.dumps(Batch.of(group)["model_inputs"])) < 120_000


def test_other_models_get_every_input_but_the_routes():
    plain, seeing = sampled(1), sampled(1)
    seeing.model_inputs["images"] = ["cat.png"]
    assert "model_inputs" not in without_routes(Batch.of([plain]))
    joined = Batch.cat([Batch.of([seeing]), Batch.of([Episode.of([1])])])
    assert without_routes(joined)["model_inputs"] == [{"images": ["cat.png"]}, {}]
