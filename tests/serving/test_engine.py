import collections
import random
import sys
import threading

import numpy as np
import pytest
import torch

import tilewright as tw
from tests.serving.models import SIZES, assert_follows, finish, random_prompts, reference_logits, serve
from tilewright.serving import Engine, Request, RequestError
from tilewright.serving.linear import Linear
from tilewright.serving.requests import Sampling
from tilewright.serving.sampling import SETTINGS, pick_tokens, settings_of

PROMPTS = random_prompts(1, 2, 15, 16, 17, 40, 97, 5, 33)


@pytest.fixture
def engine(tiny, device):
    engine = Engine.from_pretrained(tiny[0], device, num_pages=40, max_step_tokens=48)
    yield engine
    assert engine.available_pages == 40


def test_batches_follow_the_reference_and_compile_nothing(tiny, engine):
    compiles = tw.cache_info().compiles
    batched = serve(engine, PROMPTS, 20)
    assert_follows(tiny[1], batched)
    assert [engine.generate([prompt], 20)[0] for prompt in PROMPTS] == [r.output for r in batched]
    engine.warm_up()
    assert tw.cache_info().compiles == compiles


def test_a_small_pool_recomputes_and_loses_nothing(tiny, device):
    engine = Engine.from_pretrained(tiny[0], device, num_pages=8, max_step_tokens=7, max_batch=5)
    requests = serve(engine, PROMPTS, 32)
    assert engine.preemptions > 0 and engine.available_pages == 8
    assert {len(request.output) for request in requests} == {32}
    assert_follows(tiny[1], requests)


def test_requests_come_and_go_at_random(tiny, device):
    engine, chance = (
        Engine.from_pretrained(tiny[0], device, num_pages=6, max_step_tokens=20),
        random.Random(0),
    )
    requests = []
    for _ in range(200):
        if chance.random() < 0.3:
            (prompt,) = random_prompts(chance.randint(1, 50))
            requests.append(engine.submit(prompt, chance.randint(1, 30), keep_logits=True))
        if requests and chance.random() < 0.1:
            engine.cancel(chance.choice(requests))
        engine.step()
        assert engine.available_pages == 6 - len({page for request in requests for page in request.pages})
    finish(engine, requests)
    assert {request.finish_reason for request in requests} == {"length", "cancelled"}
    assert_follows(tiny[1], [request for request in requests if request.output])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_as_close_as_the_references(tiny, device, dtype):
    folder, model = tiny
    narrow = type(model).from_pretrained(folder, dtype=dtype)
    requests = serve(Engine.from_pretrained(folder, device, dtype, num_pages=40), PROMPTS, 8)
    exact, theirs = (torch.cat([reference_logits(m, r) for r in requests]) for m in (model, narrow))
    ours = torch.stack([row for request in requests for row in request.logits]).cpu()
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


def test_a_step_is_free_of_races_and_stray_accesses(tiny):
    with tw.target("cpu_sim"):
        engine = Engine.from_pretrained(tiny[0], num_pages=8)
        assert_follows(tiny[1], serve(engine, random_prompts(1, 16, 3, 2, 2), 2))


def test_a_decode_step_calls_no_python_for_a_layer(device):
    def calls(layers):
        engine = Engine.from_config(SIZES | {"num_hidden_layers": layers}, device, num_pages=8)
        engine.submit([1, 2], 9), engine.submit([3], 9)
        for _ in range(3):
            engine.step()
        events = collections.Counter()
        sys.setprofile(lambda frame, event, _: events.update([event]))
        engine.step()
        sys.setprofile(None)
        return events["call"]

    assert calls(8) < calls(1) + 7


def test_stop_tokens_and_streams(engine):
    (tokens,) = engine.generate(PROMPTS[2:3], 12)
    assert list(engine.stream(PROMPTS[2], 12)) == tokens and engine.generate([[1]], 0) == [[]]
    assert engine.generate(PROMPTS[2:3], 12, stop_tokens=[tokens[5]]) == [
        tokens[: tokens.index(tokens[5]) + 1]
    ]
    assert engine.generate(np.array(PROMPTS[2:3]), 12) == engine.generate(torch.tensor(PROMPTS[2:3]), 12)
    with pytest.raises(RequestError, match="too long"):
        engine.submit([1] * 100, np.uint8(200))
    stream = engine.stream(PROMPTS[2], 12)
    assert next(stream) == tokens[0] and engine.available_pages < 40
    stream.close()


def test_a_seed_gives_the_same_tokens_in_any_batch(engine):
    options = {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    batched = engine.generate(PROMPTS, 10, **options)
    assert [engine.generate([prompt], 10, **options)[0] for prompt in PROMPTS] == batched
    assert batched != engine.generate(PROMPTS, 10, **options | {"seed": 8})
    greedy = engine.generate(PROMPTS, 10)
    assert engine.generate(PROMPTS, 10, temperature=1e-60) == greedy != batched
    assert engine.generate(PROMPTS, 10, temperature=1, top_p=1e-9) == greedy


def sample(logits, requests):
    columns = zip(*(settings_of(request, 1) for request in requests))
    table = {name: torch.tensor(column, device=logits.device) for name, column in zip(SETTINGS, columns)}
    picks = torch.empty(len(logits), dtype=torch.int32, device=logits.device)
    pick_tokens(logits, table, picks)
    return picks.tolist()


def test_a_sample_inverts_the_sorted_nucleus(device):
    logits = torch.randn(60, 20001, generator=torch.Generator().manual_seed(0)) * 4
    requests = [
        Request([0], Sampling(1, 0.7 + k % 3, (0.3, 0.9, 1)[k // 20], k, frozenset())) for k in range(60)
    ]
    for row, request, pick in zip(logits.double(), requests, sample(logits.to(device), requests)):
        temperature, top_p, *_, draw = settings_of(request, 1)
        chances = (row / temperature).softmax(0)
        best = chances.sort(descending=True).values
        sums = (chances * (chances >= best[(best.cumsum(0) < top_p).sum().clamp(max=20000)])).cumsum(0)
        before = sums[pick - 1] if pick else 0
        assert before < sums[pick] and before - 2e-4 <= draw * sums[-1] <= sums[pick] + 2e-4


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.9, "top_p": 0.8, "seed": 3}, {"stop_tokens": range(0, 211, 25)}]
)
def test_steps_that_run_ahead_give_the_same_tokens(engine, options, monkeypatch):
    def served():
        requests = [engine.submit(prompt, 30 + 3 * k, **options) for k, prompt in enumerate(PROMPTS[:5])]
        for step in range(100):
            engine.step()
            if step == 9:
                requests.append(engine.submit(PROMPTS[5], 20, **options))
            if step == 20:
                engine.cancel(requests[1])
        return [request.output[:15] if k == 1 else request.output for k, request in enumerate(requests)]

    monkeypatch.setattr(engine, "_runs_ahead", False)
    expected, launch, ahead = served(), engine._stepper.launch_after, []
    monkeypatch.setattr(engine, "_runs_ahead", True)
    monkeypatch.setattr(engine._stepper, "launch_after", lambda last: ahead.append(launch(last)) or ahead[-1])
    assert served() == expected and any(ahead)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.1, 0.5, 0.15, 0.25]), (1, 0.7, [0, 2 / 3, 0, 1 / 3]), (0.5, 0.95, [0, 0.746, 0.067, 0.187])],
)
def test_samples_have_the_right_distribution(device, temperature, top_p, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25], device=device).log().repeat(4000, 1)
    requests = [Request([0], Sampling(1, temperature, top_p, seed, frozenset())) for seed in range(4000)]
    shares = np.bincount(sample(logits, requests), minlength=4) / 4000
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert ((shares == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt 1 is empty"),
        ([1, 211], {}, "token id 211 at position 1, outside the vocabulary of 211"),
        ([-1], {}, "token id -1"),
        ([1.0], {}, "no integer"),
        (5, {}, "must be a list of token ids"),
        ([1] * 250, {}, "the model's context of 256"),
        ([1] * 60, {}, "the KV pool of 4 pages"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": 10**400}, "temperature"),
        ([1], {"temperature": np.float16("inf")}, "temperature"),
        ([1], {"repetition_penalty": np.float16(0)}, "repetition_penalty"),
        ([1], {"seed": 1 << 20000, "temperature": 1}, "seed"),
        ([1], {"beams": 5}, "no option beams"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"seed": "x"}, "seed"),
        ([1], {"stop_tokens": [999]}, "stop_tokens holds"),
    ],
)
def test_a_bad_request_harms_no_other(tiny, prompt, options, message):
    engine = Engine.from_pretrained(tiny[0], num_pages=4)
    running = engine.submit([3, 4], 8, keep_logits=True)
    engine.step()
    with pytest.raises(RequestError, match=message):
        engine.generate([[3, 4], prompt], 8, **options)
    assert_follows(tiny[1], finish(engine, [running]))
    if not options:
        good, bad = engine.generate([[3, 4], prompt], 8, return_errors=True)
        assert good == running.output and isinstance(bad, RequestError)
    assert engine.available_pages == 4


def test_an_interrupt_while_a_request_is_admitted_does_not_lose_it(tiny, engine):
    class Interrupted(collections.deque):
        def popleft(self):
            super().popleft()
            raise KeyboardInterrupt

    engine._scheduler.arrived = Interrupted()
    request = engine.submit(PROMPTS[2], 3, keep_logits=True)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert engine.step() == [request]
    assert_follows(tiny[1], finish(engine, [request]))


@pytest.mark.parametrize("steps", [0, 1, 4, 9])
def test_an_interrupt_frees_its_pages_and_spares_the_others(tiny, engine, monkeypatch, steps):
    other, tables, countdown = (
        engine.submit(PROMPTS[4], 20, keep_logits=True),
        engine._stepper._tables,
        [steps],
    )
    download = tables.download

    def interrupted(*columns):  # the device has taken pages that the host has not heard of
        countdown[0] -= 1
        if countdown[0] == -1:
            raise KeyboardInterrupt
        return download(*columns)

    monkeypatch.setattr(tables, "download", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, 20)
    assert engine.available_pages == 40
    assert_follows(tiny[1], finish(engine, [other]))


@pytest.mark.gpu
def test_a_step_in_flight_at_an_interrupt_does_not_overwrite_the_next(tiny, monkeypatch):
    engine = Engine.from_pretrained(tiny[0], "cuda", num_pages=40, max_step_tokens=48)
    wanted, tables = engine.generate(PROMPTS[:4], 12), engine._stepper._tables
    engine.warm_up()
    download = tables.download

    def late(*columns):
        torch.cuda._sleep(50_000_000)
        return download(*columns)

    def interrupted(flight):
        raise KeyboardInterrupt

    requests = [engine.submit(prompt, 12) for prompt in PROMPTS[:4]]
    for _ in range(3):
        engine.step()
    monkeypatch.setattr(tables, "download", late)
    monkeypatch.setattr(engine, "_append_tokens", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    monkeypatch.undo()
    assert [request.output for request in finish(engine, requests)] == wanted


@pytest.mark.gpu
def test_callers_may_have_streams_of_their_own(tiny):
    engine = Engine.from_pretrained(tiny[0], "cuda", num_pages=40, max_step_tokens=48)
    wanted, streams = engine.generate(PROMPTS[5:6], 12), [torch.cuda.Stream(), torch.cuda.Stream()]
    engine.warm_up()
    request = engine.submit(PROMPTS[5], 12)
    for k in range(12):
        with torch.cuda.stream(streams[k % 2]):
            torch.cuda._sleep(50_000_000 * (k % 2))
            engine.step()
    assert [request.output] == wanted


@pytest.mark.gpu
def test_a_new_thread_may_be_the_one_to_capture_a_step(tiny):
    engine = Engine.from_pretrained(tiny[0], "cuda", num_pages=40, max_step_tokens=48, prefix_cache=False)
    results = [engine.generate(PROMPTS[5:6], 1)]
    thread = threading.Thread(target=lambda: results.append(engine.generate(PROMPTS[5:6], 1)))
    thread.start()
    thread.join()
    assert results[1:] == results[:1]


def test_threads_share_an_engine(engine):
    results = {}
    threads = [
        threading.Thread(target=lambda k=k: results.update({k: engine.generate([PROMPTS[k]], 10)[0]}))
        for k in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[k] for k in range(4)] == engine.generate(PROMPTS[:4], 10)


@pytest.mark.parametrize("rows", [2, 70])
def test_linear(device, rows, n=37, k=51):
    torch.manual_seed(0)
    x, weight, bias, out = (
        torch.randn(shape, device=device) for shape in ((rows, k), (n, k), (n,), (rows, n))
    )
    product = (x.double() @ weight.double().T).float()
    Linear(weight, bias)(x, out)
    torch.testing.assert_close(out, product + bias, atol=1e-3, rtol=0)
    Linear(weight)(x, out.fill_(float("nan")))
    torch.testing.assert_close(out, product, atol=1e-3, rtol=0)


@pytest.mark.gpu
def test_a_decode_graph_outlives_the_shared_cublas_workspaces(monkeypatch):
    monkeypatch.setattr("tilewright.serving.linear._most_rows", lambda *_: 1)
    wide = SIZES | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1}
    wide |= {"num_attention_heads": 8, "num_key_value_heads": 4}
    engine, prompts = Engine.from_config(wide, "cuda", "bfloat16", num_pages=64), random_prompts(*[4] * 64)
    before = engine.generate(prompts, 6)
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does around its own captures
    torch.cuda.empty_cache()
    assert engine.generate(prompts, 6) == before
