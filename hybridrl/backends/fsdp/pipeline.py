"""One stage of a model, run by PyTorch's pipeline schedules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybridrl.backends.hf.plans import stage_of_module
from hybridrl.backends.training.mesh import Mesh


class Stage:
    """Empties the modules of other stages, so that the model's own forward pass runs this one."""

    def __init__(self, model: Any, mesh: Mesh, device: torch.device, dtype: torch.dtype) -> None:
        self._mesh, self._device, self._dtype = mesh, device, dtype
        self._width = model.config.get_text_config().hidden_size
        self.last = mesh.stage == mesh.layout.pipeline - 1
        self._received: Tensor | None = None
        self._entering: Tensor | None = None
        stages = stage_of_module(model, mesh.layout)
        self.stored_as: dict[str, str] = {}
        """Each tensor's name in the whole model, where a tied one has its first name only."""
        self.holders: dict[str, list[int]] = {}
        firsts: dict[int, str] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            stage = next(at for path, at in stages.items() if name.startswith(f"{path}."))
            self.stored_as[name] = firsts.setdefault(id(tensor), name)
            self.holders.setdefault(self.stored_as[name], []).append(stage)
        embedding = model.get_input_embeddings()
        for path, stage in stages.items():
            module = model.get_submodule(path)
            if stage != mesh.stage:
                # PyTorch has no public way to empty a module.
                for contents in (module._modules, module._parameters, module._buffers):  # noqa: SLF001
                    contents.clear()
                earlier = self._embed if module is embedding else self._skip
                module.forward = earlier if stage < mesh.stage else _pass_on

    def run(self, count: int, length: int, step: Callable[[int], Tensor]) -> None:
        """Run `count` micro-batches forward and, if gradients are on, backward.

        `step(number)` gives [length, width] for the next stage, or on the last one the [1] loss.
        """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        def forward(received: Tensor | None = None, *, number: Tensor) -> Tensor:
            self._received = received
            try:
                return step(int(number))
            finally:
                self._received = self._entering = None

        # PyTorch would keep a stage's weights and gradients unsharded if it saw FSDP inside.
        module = nn.Module()
        module.forward = forward
        trains = torch.is_grad_enabled()
        hidden = torch.empty(length, self._width, dtype=self._dtype, device="meta")
        inputs = (hidden.requires_grad_(trains),) if self._mesh.stage else ()
        output = hidden.new_empty(1, dtype=torch.float32) if self.last else hidden
        stage = PipelineStage(
            module,
            self._mesh.stage,
            self._mesh.layout.pipeline,
            self._device,
            input_args=inputs,
            output_args=(output.requires_grad_(trains),),
            group=self._mesh.pipeline,
        )
        schedule: Any = (
            Schedule1F1B(stage, count, lambda loss, _: loss, scale_grads=False)
            if trains
            else ScheduleGPipe(stage, count, scale_grads=False)
        )
        numbers = torch.arange(count)
        try:
            schedule.step(number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:  # It wraps every error, a lack of memory too.
            raise error.__cause__ or error from None

    def _embed(self, tokens: Tensor) -> Tensor:
        if self._received is None:  # The probe runs each stage alone, on any function of tokens.
            features = torch.arange(self._width, device=tokens.device)
            self._entering = (tokens[..., None] * features + 1).sin().to(self._dtype)
        else:
            self._entering = self._received[: tokens.numel()].unflatten(0, tokens.shape)
        return torch.zeros_like(self._entering)  # What the model does to embeddings is done.

    def _skip(self, *_: Any, **__: Any) -> Tensor | None:
        return self._entering


def _pass_on(hidden: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden
