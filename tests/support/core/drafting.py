"""The least that a host must do to speculate."""

import numpy as np
import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.speculation.loading import load_speculator
from atom_core.speculation.records import NO_TOKEN, Requests, Verified
from atom_core.speculation.verify import count_new_tokens
from atom_core.standalone.pages import PagePool
from tests.support.models.checkpoints import prompt

PAGE_SIZE = 8
PAGES_EACH = 16


class Host:
    """Greedy generation for up to three requests, each of which has pages of its own."""

    def __init__(self, folder, options, device="cpu", context_length=0):
        backbone = Backbone(
            device=device,
            max_tokens=96,
            images=False,
            speculation=options.kind,
            max_requests=3,
            max_context=128,
            context_length=context_length,
        )
        self.model = backbone.build(Config.read(folder), torch.float32)
        plan_load(self.model, folder).bind(self.model.context.device)
        self.pool = PagePool(self.model, 3 * PAGES_EACH, PAGE_SIZE)
        self.speculator = load_speculator(options, backbone, self.model)
        self.speculator.allocate(3 * PAGES_EACH, PAGE_SIZE)
        self.num_drafted = self.num_accepted = 0

    def start(self, prompts):
        self.texts = [list(ids) for ids in prompts]
        self.lengths = [0] * len(prompts)
        self.drafts = torch.full((len(prompts), self.speculator.max_drafts), NO_TOKEN)

    def describe(self):
        """The next step, with the drafts of the last."""
        chunks = []
        for row, (text, length, drafts) in enumerate(zip(self.texts, self.lengths, self.drafts.tolist(), strict=True)):
            drafts = [token for token in drafts if token != NO_TOKEN]
            pages = range(row * PAGES_EACH, (row + 1) * PAGES_EACH)
            chunks.append(Chunk(text[length:] + drafts, length, pages, has_drafts=bool(drafts)))
        return self.pool.describe(chunks)

    @torch.inference_mode()
    def step(self):
        step, batch = self.describe()
        self.speculator.begin_step()
        self.pool.plan(batch)
        hidden = self.model(step)
        device = hidden.device
        drafts = self.drafts.to(device)
        num_drafts = (drafts != NO_TOKEN).sum(1)
        rows = (batch.query_starts[1:] - 1 - num_drafts)[:, None] + torch.arange(drafts.shape[1] + 1, device=device)
        chosen = self.model.logits(hidden).argmax(1)[rows.clamp(max=len(hidden) - 1)]
        num_new = count_new_tokens(drafts, chosen)
        for text, tokens, count in zip(self.texts, chosen.tolist(), num_new.tolist(), strict=True):
            text += tokens[:count]
        self.lengths = [len(text) - 1 for text in self.texts]
        self.num_drafted += int(num_drafts.sum())
        self.num_accepted += int((num_new - 1).sum())

        indices = torch.arange(len(self.texts), device=device)
        newest, lengths = (indices.new_tensor(values) for values in ([text[-1] for text in self.texts], self.lengths))
        self.speculator.commit(Verified(step, batch, hidden, indices, num_drafts + 1 - num_new, newest))
        capacities = torch.full_like(lengths, PAGES_EACH * PAGE_SIZE)
        requests = Requests(indices, lengths, capacities, batch.page_table, lambda: list(map(np.array, self.texts)))
        self.drafts = self.speculator.propose(requests).cpu()

    def generate(self, prompts, max_tokens):
        self.start(prompts)
        while any(len(text) < len(ids) + max_tokens for text, ids in zip(self.texts, prompts, strict=True)):
            self.step()
        return [text[len(ids) :][:max_tokens] for text, ids in zip(self.texts, prompts, strict=True)]


PROMPTS = [prompt(19, seed=1), prompt(1, seed=2), prompt(30, seed=3)]


@torch.no_grad()
def greedy_drafts(pair, text, count):
    """Those of the plain statement of a head."""
    ids = torch.tensor([text])
    _, prior = pair.model(ids[:, :-1])
    for _ in range(count):
        logits, own = pair.head(ids[:, 1:], prior)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
        prior = torch.cat([prior, own[:, -1:]], dim=1)
    return ids[0, -count:].tolist()


def assert_drafts_as_stated(host, pair, steps=3, prompts=PROMPTS):
    host.start(prompts)
    for _ in range(steps):
        host.step()
        assert host.drafts.tolist() == [greedy_drafts(pair, text, host.speculator.max_drafts) for text in host.texts]
