"""Models in bfloat16 at sizes that vendors' kernels take, and how near their logits must be."""

from tests.support.models import checkpoints, reference

IDS = checkpoints.prompt(20)
WIDTHS = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
HEADS = {**WIDTHS, "head_dim": 64, "num_attention_heads": 4}


def save(name, folder, sizes):
    checkpoints.random_model(name, **sizes).bfloat16().save_pretrained(folder)
    return folder


def assert_tokens_within(bound, actual, folder):
    """Every token, as a share of its length. A wrong layout gives about 1.

    Where a router leaves experts out, 16 bits may tip a close choice. That excuses two tokens, but no step of decode.
    """
    expected = reference.logits(folder, IDS)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    config = reference.load(folder).config
    experts = getattr(config, "n_routed_experts", None) or getattr(config, "num_experts", 0)
    excused = 2 if experts > getattr(config, "num_experts_per_tok", 0) else 0
    assert errors.isfinite().all()
    assert (errors[:-2] > bound).sum() <= excused, errors
    assert errors[-2:].max() <= bound, errors
