"""Gloo ranks on one machine with no host, for the benchmark of layouts and the core's tests."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.functional import pad

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.models.base.language_model import LanguageModel
from atom_core.parallel.groups import Group, Groups
from atom_core.standalone.pages import PagePool


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis."""

    dp: int = 1
    pp: int = 1
    pcp: int = 1
    tp: int = 1
    ep: int = 1
    exchange: str | None = None

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.pcp * self.tp

    def __str__(self) -> str:
        sizes = [f"{axis.upper()} {size}" for axis, size in vars(self).items() if isinstance(size, int) and size > 1]
        return (" x ".join(sizes) or "One rank") + (f", {self.exchange}" if self.exchange else "")

    def groups(self) -> Groups:
        """Every rank must call this."""
        grid = torch.arange(self.ranks).view(self.dp, self.pp, self.pcp, self.tp)
        dp, pp, pcp, tp = range(grid.ndim)

        def along(*axes: int) -> Group:
            moved = grid.movedim(axes, tuple(range(-len(axes), 0)))
            members = moved.flatten(-len(axes)).flatten(0, -2).tolist()
            if len(members[0]) == 1:
                return Group()
            handle, _ = distributed.new_subgroups_by_enumeration(members)
            assert isinstance(handle, distributed.ProcessGroup)
            return Group(handle.rank(), handle.size(), handle)

        return Groups(
            tp=along(tp),
            pp=along(pp),
            dp=along(dp),
            pcp=along(pcp),
            ep=along(dp, pcp, tp),
            expert_shards=self.ep,
            exchange=self.exchange,
        )


def on_ranks(count: int, work: Callable[[], Any], port: int = 0) -> list[Any]:
    """What `work` returns on each of `count` forked ranks. They meet in a file, or at a `port` of the loopback."""
    with tempfile.TemporaryDirectory() as folder:

        def main(rank: int) -> None:
            machine.claim_share(rank, count)
            torch.set_num_threads(1)
            rendezvous = f"tcp://127.0.0.1:{port}" if port else f"file://{folder}/store"
            distributed.init_process_group("gloo", rendezvous, timedelta(seconds=120), count, rank)
            try:
                with torch.inference_mode():
                    torch.save(work(), f"{folder}/{rank}")
                distributed.barrier()
            except BaseException:
                Path(folder, f"{rank}.error").write_text(traceback.format_exc())
                os._exit(1)  # at once, so that the other ranks' collectives fail too

        ranks = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(count)]
        with contextlib.ExitStack() as stack:
            for process in ranks:
                process.start()
                stack.callback(process.kill)
            for process in ranks:
                process.join()
        if errors := sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime):
            raise RuntimeError(errors[0].read_text())
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(count)]


class Rank:
    """One rank's model, and what a host does for it: pipeline messages, and cutting chunks for PCP."""

    def __init__(self, folder: Path, groups: Groups, dtype: torch.dtype, pages: int, page_size: int) -> None:
        self.groups = groups
        self.model: LanguageModel = Backbone(groups=groups).build(Config.read(folder), dtype)
        plan_load(self.model, folder).bind(self.model.context.device)
        self._pool = PagePool(self.model, pages, page_size)

    def run(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """The hidden states of the chunks' tokens, on the last stage."""
        pcp = self.groups.pcp
        pp = self.groups.pp
        shares = [[_share(chunk, Group(rank, pcp.size)) for chunk in chunks] for rank in range(pcp.size)]
        described = [self._pool.describe(share) for share in shares]
        longest = max(len(step.token_ids) for step, _ in described)

        def padded(x: Tensor, value: int = 0) -> Tensor:
            return pad(x, (0, longest - len(x)), value=value)

        step, batch = described[pcp.rank]
        self._pool.plan(replace(batch, slots=torch.cat([padded(each.slots, -1) for _, each in described])))
        step = replace(step, token_ids=padded(step.token_ids), positions=padded(step.positions))
        if not self.groups.is_first_stage:
            residual = torch.empty(longest, self.model.hidden_size, dtype=self.model.context.dtype)
            with pp.sending(0):
                distributed.recv(residual, group=pp.handle, group_src=pp.rank - 1)
            step = replace(step, embeddings=residual)
        hidden: Tensor = self.model(step)
        if not self.groups.is_last_stage:
            with pp.sending(hidden.nbytes):
                distributed.send(hidden, group=pp.handle, group_dst=pp.rank + 1)
            return None
        return hidden if pcp.size == 1 or not chunks else self._restore(hidden, shares)

    def _restore(self, hidden: Tensor, shares: list[list[Chunk]]) -> Tensor:
        gathered = hidden.new_empty(len(shares), *hidden.shape)
        self.groups.pcp.all_gather(gathered.flatten(0, 1), hidden)
        lengths = [[len(chunk.token_ids) for chunk in share] for share in shares]
        pieces = [rows[: sum(sizes)].split_with_sizes(sizes) for rows, sizes in zip(gathered, lengths, strict=True)]
        return torch.cat([piece for of_chunk in zip(*pieces, strict=True) for piece in of_chunk])


def _share(chunk: Chunk, pcp: Group) -> Chunk:
    local = pcp.uneven_share(len(chunk.token_ids))
    return Chunk(chunk.token_ids[local.start : local.stop], chunk.start + local.start, chunk.pages)
