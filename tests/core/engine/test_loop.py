import asyncio
from concurrent.futures import ThreadPoolExecutor
from random import Random
from types import SimpleNamespace

import pytest

import ggplug
from ggplug.backend import Ticket
from ggplug.engine.generation import Generation
from ggplug.engine.runner import Runner
from ggplug.tokenizer.stream import TextStream
from support.servers import PATIENCE, Gate, wait_until

PROMPTS = [Random(seed).choices(range(256), k=10 + 7 * seed) for seed in range(6)]


def seeded(model, prompt, tokens=20):
    return model.complete(prompt, max_tokens=tokens, seed=len(prompt))


@pytest.fixture
def model(tiny_model):
    """It drafts nothing, so that its steps can be counted."""
    settings = {"threads": 1, "micro_batch": 24, "sequences": 6, "speculation": "none"}
    with ggplug.load(tiny_model, device="cpu", **settings) as loaded:
        yield loaded


@pytest.fixture
def alone(tiny_model):
    with ggplug.load(tiny_model, device="cpu", threads=1) as model:
        yield lambda prompt, tokens=20: seeded(model, prompt, tokens).read()


@pytest.fixture
def steps(model, monkeypatch):
    """The token count of each sequence in each of the model's steps."""
    seen = []

    def queue(batch, *rest):
        seen.append([it.stop - it.start for it in batch])
        return Runner.queue(model._runner, batch, *rest)

    monkeypatch.setattr(model._runner, "queue", queue)
    return seen


@pytest.fixture
def events(model, monkeypatch):
    """Makes the device asynchronous. Q is a step queued, W a wait for one, and T a token's text."""
    seen, run, push = [], model._runner.program.run, TextStream.push

    class Later(Ticket):
        def __init__(self, *arguments):
            seen.append("Q")
            self.ticket = run(*arguments)

        def result(self):
            seen.append("W")
            return self.ticket.result()

    monkeypatch.setattr(model._runner.program, "run", Later)
    monkeypatch.setattr(TextStream, "push", lambda *given: seen.append("T") or push(*given))
    return seen


def test_open_replies_share_their_steps(model, alone, steps):
    replies = [seeded(model, it) for it in PROMPTS[:3]]
    assert [it.read() for it in replies] == list(map(alone, PROMPTS[:3]))
    assert steps.count([1, 1, 1]) > 10


def test_replies_that_outgrow_the_pages_wait_or_are_recomputed(model, alone, steps):
    replies = [seeded(model, it, 100) for it in PROMPTS]
    assert [it.read() for it in replies[::-1]] == [alone(it, 100) for it in PROMPTS[::-1]]
    assert sum(map(sum, steps)) > sum(len(it) + 99 for it in PROMPTS)
    assert model.status() == ggplug.Status(0, 0, 0, 8, None)


def test_a_long_prompt_is_read_in_chunks_between_a_running_replys_tokens(model, steps):
    running = seeded(model, PROMPTS[0], 50)
    next(running)
    seeded(model, [7] * 120, 1).read()
    assert steps == [[10], *[[1, 6]] * 20]
    assert running.completion_tokens == 21


def test_micro_batches_and_the_next_step_are_queued_before_any_wait(model, events):
    model._runner.depth = 3
    seeded(model, [7] * 120, 3).read()
    assert "".join(events) == "QQQW" + "QW" + "QW" + "W" + "WQT" + "WQT" + "WT"


def test_a_step_that_was_queued_ahead_adds_nothing_after_a_stop_string(model, alone, events):
    whole = alone(PROMPTS[1])
    reply = model.complete(PROMPTS[1], seed=len(PROMPTS[1]), stop=whole[:5])
    assert (reply.read(), reply.completion_tokens) == ("", 5)
    assert seeded(model, PROMPTS[2]).read() == alone(PROMPTS[2])


def test_tasks_and_threads_share_a_model(model, alone):
    async def pieces(prompt):
        return "".join([it async for it in seeded(model, prompt)])

    async def everyone():
        return await asyncio.gather(
            *map(pieces, PROMPTS[:2]),
            *(seeded(model, it).aread() for it in PROMPTS[2:4]),
            *(asyncio.to_thread(seeded(model, it).read) for it in PROMPTS[4:]),
        )

    assert asyncio.run(everyone()) == list(map(alone, PROMPTS))


def test_a_cancelled_task_closes_its_reply(model):
    async def cancelled():
        reply = seeded(model, PROMPTS[0], 200)
        task = asyncio.create_task(reply.aread())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return reply, model.status()

    reply, status = asyncio.run(cancelled())
    assert (reply.finish_reason, status.running, status.waiting) == (None, 0, 0)


def test_logits_and_close_get_their_turn_beside_a_reply_without_end(tiny_model):
    with ggplug.load(tiny_model, device="cpu", threads=1, context=2**16) as model:
        expected, reply = model.logits([1, 2]), model.complete("a")
        with ThreadPoolExecutor(1) as pool:
            next(reply)
            reading = pool.submit(reply.read)
            for _ in range(20):
                assert (model.logits([1, 2]) == expected).all()
            model.close()
            with pytest.raises(ggplug.InputError, match="closed"):
                reading.result()


def test_ctrl_c_in_a_step_loses_no_reply(model, alone, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    replies = [seeded(model, it) for it in PROMPTS[:2]]
    next(replies[1])
    with monkeypatch.context() as patch:
        patch.setattr(model._runner.program, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            replies[0].read()
    assert [it.read() for it in replies] == list(map(alone, PROMPTS[:2]))


def test_a_fault_in_one_reply_ends_no_other(model, alone):
    broken, sound = (seeded(model, it) for it in PROMPTS[:2])
    broken._generation.sampler.choose = lambda *_: 1 / 0
    assert sound.read() == alone(PROMPTS[1])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            broken.read()


def test_a_failed_step_spares_the_replies_that_wait(model, alone, monkeypatch):
    def full(*_):
        raise ggplug.OutOfMemory("no room")

    replies = [seeded(model, PROMPTS[0]) for _ in range(7)]
    with monkeypatch.context() as patch:
        patch.setattr(model._runner.program, "run", full)
        with pytest.raises(ggplug.OutOfMemory):
            replies[0].read()
    assert replies[6].read() == alone(PROMPTS[0])


def test_a_step_does_not_visit_a_long_queue(model, monkeypatch):
    visits, tell = [], Generation.report
    monkeypatch.setattr(Generation, "report", lambda it: visits.append(it) or tell(it))
    replies = [seeded(model, [it], 1) for it in range(120)]
    assert [len(it.read()) for it in replies] == [1] * 120
    assert len(visits) <= 2 * len(replies)


def test_replies_that_end_without_a_step_do_not_pile_up(model):
    unread = seeded(model, PROMPTS[0])
    for _ in range(50):
        seeded(model, PROMPTS[0]).close()
    assert len(model._driver._generations) <= 4
    assert len(unread.read()) == 20


def test_leaving_an_async_loop_stops_the_steps_and_keeps_the_rest(model, alone):
    reply, gate = seeded(model, PROMPTS[0], 100), Gate(model)

    async def first_piece():
        gate.let(1)
        async for _ in reply:
            break
        while reply._generation.waiter:  # The loop closes a dropped iterator a little later.
            await asyncio.sleep(0)

    asyncio.run(asyncio.wait_for(first_piece(), PATIENCE))
    gate.let()
    wait_until(lambda: not model._driver._background)
    assert reply.completion_tokens <= 2
    assert reply.read() == alone(PROMPTS[0], 100)


def test_a_reply_that_arrives_while_a_device_works_joins_the_next_step(model, monkeypatch):
    sizes, late = [], []

    def queue(batch, *rest):
        sizes.append(len(batch))
        finished = Runner.queue(model._runner, batch, *rest)

        def result():
            if len(sizes) == 2:
                late.append(seeded(model, [1, 2]))
            return finished.result()

        return SimpleNamespace(result=result)

    monkeypatch.setattr(model._runner, "queue", queue)
    model.complete([3, 4], max_tokens=4, ignore_eos=True).read()
    assert sizes[:4] == [1, 1, 2, 2]
