"""Orders the streams that share a plan on a GPU. A graph's order is left to whoever replays it."""

from typing import Any

import torch

from attnc.call.arrays import Turns


class StreamTurns(Turns):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._index = device.index
        # Those that have used the plan since it was last written, by handle; the writer first.
        self._streams: dict[int, torch.cuda.Stream] = {}

    def begin(self, work: Any, writes: bool) -> None:
        self._lock.acquire()
        if not writes and torch._C._cuda_getCurrentRawStream(self._index) in self._streams:
            return
        try:
            with torch.cuda.device(self._index):
                if not torch.cuda.is_current_stream_capturing():
                    self._follow(torch.cuda.current_stream(), work, writes)
        except BaseException:
            self._lock.release()
            raise

    def _follow(self, stream: torch.cuda.Stream, work: Any, writes: bool) -> None:
        for other in list(self._streams.values())[: None if writes else 1]:
            if other != stream:
                stream.wait_stream(other)
        # Or the allocator could hand a freed plan out while this stream still reads it.
        if stream.cuda_stream not in self._streams and hasattr(work, "memory"):
            work.memory.record_stream(stream)
        self._streams = ({} if writes else self._streams) | {stream.cuda_stream: stream}
