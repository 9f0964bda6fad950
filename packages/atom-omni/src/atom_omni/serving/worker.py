"""The worker's side of a request."""

from collections.abc import Callable
from typing import Any

from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
from vllm_omni.errors import OmniClientError

from atom_omni import activations
from atom_omni.log import logger
from atom_omni.serving import admission, steps
from atom_vllm.log import shorten_paths


class AtomWorker(DiffusionWorker):
    """Omni's worker, which can tell the engine about its pipeline."""

    def describe_admission(self) -> admission.Admission:
        pipeline = self.model_runner.pipeline
        return admission.Admission() if pipeline is None else admission.describe(pipeline, self.od_config)


def run_batch(execute: Callable[..., Any], runner: Any, reqs: list[Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the run of a batch from its prompts to its results."""
    if not reqs or runner.corrected is None:
        return execute(runner, reqs, *args, **kwargs)
    with steps.following(runner.pipeline, runner.od_config, reqs) as followed:
        try:
            runner.corrected.prepare(reqs[0])
            return execute(runner, reqs, *args, **kwargs)
        except ValueError as error:
            # Pipelines check their inputs in this way before the first step, and omni would answer with a 500.
            if followed.began or len(reqs) > 1:
                raise
            logger.warning("The pipeline refused request %s.", reqs[0].request_id, exc_info=True)
            refusal = OmniClientError(shorten_paths(str(error)))
            return runner._runner_output_from_outputs(reqs, [DiffusionOutput.from_exception(refusal)])
        finally:
            activations.offer_unused()
