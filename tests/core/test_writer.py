import asyncio
import time
from types import SimpleNamespace

from schedsvc.core.controller import Controller
from schedsvc.core.options import EngineOptions
from schedsvc.core.write import Write
from schedsvc.engine.writer import Writer
from schedsvc.model.bookkeeping import Watermark
from schedsvc.state.cluster import Cluster


class Chore(Controller):
    """Falls due with the first write."""

    def __init__(self, done):
        self._done = done

    def observe(self, cluster, changes, now_ms):
        if "chore" not in self._done:
            self.alarms.ring()

    def run(self, draft):
        self._done.extend("chore" for _ in self.alarms.take())
        yield


async def test_a_line_of_long_writes_does_not_keep_a_controller_asleep():
    done = []
    journal = SimpleNamespace(
        durable=Cluster(), append=id, flush=tuple, when_durable=lambda _, finish: finish()
    )
    writer = Writer(journal, [Chore(done)], EngineOptions())

    def long_work(draft):
        done.append("write")
        draft.put(Watermark("writes", len(done)))
        for _ in range(3):
            time.sleep(0.003)
            yield

    async def caller():
        for _ in range(6):
            await writer.submit(Write(long_work))

    running = asyncio.create_task(writer.run())
    await asyncio.sleep(0.01)
    await asyncio.gather(caller(), caller())
    running.cancel()
    assert done.index("chore") < 6
