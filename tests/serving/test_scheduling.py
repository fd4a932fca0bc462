"""The prefix cache, and requests that come and go during a step."""

import random
import threading

import pytest

from tests.serving.models import assert_follows, finish, random_prompts, serve
from tilewright.serving import Engine


def test_a_prefix_is_computed_once(tiny, device):
    engine, (prefix,) = Engine.from_pretrained(tiny[0], device, num_pages=12), random_prompts(70)
    first, second, third = (serve(engine, [p], 12)[0] for p in (prefix, [*prefix[:40], 1, 2], prefix[:64]))
    (turn,) = serve(engine, [[*first.tokens, 3]], 2)
    assert [r.cached_tokens for r in (first, second, third, turn)] == [0, 32, 48, 80]
    assert_follows(tiny[1], [second, third, turn])
    assert engine.available_pages == 12
    serve(engine, [[4] * 190], 2)
    assert serve(engine, [prefix], 1)[0].cached_tokens == 0


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_random_traffic_in_a_small_pool(tiny, runs_ahead):
    engine = Engine.from_pretrained(tiny[0], num_pages=24, page_size=4, max_batch=6, max_step_tokens=24)
    engine._runs_ahead, chance, stems, requests = runs_ahead, random.Random(0), random_prompts(40, 40, 40), []
    for _ in range(300):
        if chance.random() < 0.2:
            prompt = chance.choice(stems)[: chance.randint(1, 40)] + [1] * chance.randrange(3)
            requests.append(engine.submit(prompt, chance.randint(1, 30), stop_tokens=range(4)))
        if requests and chance.random() < 0.05:
            engine.cancel(chance.choice(requests[-5:]))
        engine.step()
    finish(engine, requests)
    assert (
        engine.available_pages == 24 and engine.preemptions and sum(r.cached_tokens for r in requests) > 100
    )
    alone = Engine.from_pretrained(tiny[0], prefix_cache=False)
    for request in requests:
        assert alone.generate([request.tokens[: request.prompt_length]], len(request.output)) == [
            request.output
        ]


def test_a_long_prompt_is_cut_finely_beside_a_stream(talker):
    engine = talker[0]
    short = engine.submit([1], 40, stop_tokens=())
    engine.step()
    long = engine.submit([200] * 200, 1)
    finish(engine, [long])
    assert len(short.output) > 200 / 32
    engine.cancel(short)


def test_submit_and_cancel_do_not_wait_for_a_step(talker, monkeypatch):
    engine, launch = talker[0], talker[0]._stepper.launch
    running, inside, go_on = engine.submit([1] * 20, 50), threading.Event(), threading.Event()
    monkeypatch.setattr(engine._stepper, "launch", lambda work: (inside.set(), go_on.wait(), launch(work))[2])
    (thread := threading.Thread(target=engine.step)).start()
    inside.wait()
    for request in [running, *(engine.submit([1], 5) for _ in range(2000))]:
        engine.cancel(request)
    go_on.set()
    thread.join()
    assert (running.finish_reason, running.output, engine.available_pages) == ("cancelled", [], 60)
