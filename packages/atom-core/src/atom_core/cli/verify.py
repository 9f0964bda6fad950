"""The report of `atom verify`, for a person."""

from typing import Any

from atom_core.verification.verify import SERVING_STAGE


def describe(report: dict[str, Any]) -> str:
    """The report in a few sentences."""
    lines = [_verdict(report)]
    if (non_finite := report["non_finite"]) and non_finite["cause"]:
        lines.append(non_finite["cause"])
    if serving := report["serving"]:
        lines.append(_describe_serving(serving))
    if (cost := report["quantization"]) and not non_finite:
        lines.append(
            f"Both ran on weights rounded by ATOM_QUANTIZE={cost['kind']}. That quantization error moves the logits by "
            f"{cost['median_error']:.1%} at the median token and {cost['largest_error']:.1%} at most, "
            f"and {cost['same_top_token']:.0%} of the top tokens of this random prompt stay the same."
        )
    return "\n".join(lines)


def _verdict(report: dict[str, Any]) -> str:
    errors = report["errors"]
    first = report["first_difference"]
    kernels = report["kernels"]
    if first == SERVING_STAGE:
        return f"ATOM agrees with transformers on {kernels} only in float32, which you can serve with --dtype float32."
    if first is None:
        largest = max(errors.values())
        return f"ATOM matches transformers on {kernels}. In float32 the largest difference is {largest:.1e}."
    non_finite = report["non_finite"] or {}
    in_atom = non_finite.get("atom") == first
    in_transformers = non_finite.get("transformers") == first
    if in_atom and in_transformers:
        return f"Both ATOM and transformers give NaN or infinity, first at {first}, so the checkpoint is at fault."
    opening = f"ATOM differs from transformers on {kernels}, first at {first}"
    if in_atom or in_transformers:
        return f"{opening}: only {'ATOM' if in_atom else 'transformers'} gives NaN or infinity there."
    return f"{opening}: by {errors[first]:.1e} of its length."


def _describe_serving(serving: dict[str, Any]) -> str:
    opening = f"In {serving['dtype']}, the kernels that serve"
    if serving["fault"]:
        return f"{opening} fail. {serving['fault']}"
    sentences = [f"{opening} pass: the output is off by {serving['output_error']:.1%} at the median token."]
    if ops := serving["ops"]:
        closest = max(ops, key=lambda op: op["median"] / op["bounds"]["median"])
        sentences.append(
            f"The op nearest its bound of {closest['bounds']['median']:.2%} is {closest['op']}, "
            f"at {closest['median']:.2%}."
        )
    return " ".join(sentences)
