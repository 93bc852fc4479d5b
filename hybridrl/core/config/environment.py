"""The recipe's `environment` section."""

from typing import Annotated, Any, Self

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, ValidationInfo, model_validator

from hybridrl.core.config.section import Named, OneOrMany, Section

_Word = Annotated[str, Field(pattern=r"^[^\x00]*[^\x00\s][^\x00]*$", coerce_numbers_to_str=True)]
_OF_AGENTS = {"context_tokens", "max_calls"}
_OF_TURNS = {"name", "tools", "max_turns", "max_observation_tokens"}


class EnvironmentSettings(Section):
    """With `name` or `tools`, a response may have many turns. An agent makes its own calls."""

    agent: Named | None = None
    """A function that plays an episode through the endpoint, as `file.py:function`."""
    command: _Word | Annotated[tuple[_Word, ...], Field(min_length=1)] | None = None
    """A program that does: a line for the shell, or a list of words."""
    context_tokens: Annotated[int, Field(ge=2)] | None = None
    """The longest prompt and reply of an agent's call. Default: the model's context, up to 8192."""
    max_calls: PositiveInt = 1000
    """An agent's calls in one episode."""
    name: Named | None = None
    """A subclass of `hybridrl.Environment`, as `file.py:Class`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the class or the agent."""
    tools: Annotated[tuple[Named, ...], OneOrMany] = ()
    """Each is `calculator`, `python`, `file.py:function`, or a method of the class."""
    tool_format: str | dict[str, Any] | None = None
    """How the model writes a call: a name, such as `hermes`, or a mapping with `open` and `close`.
    Default: as the chat template writes one."""
    max_turns: PositiveInt = 8
    """The model's turns in one response."""
    max_observation_tokens: Annotated[int, Field(ge=16)] = 256
    """A longer tool result or observation loses its middle."""
    timeout_s: PositiveFloat = 60.0
    """Time for one turn's tool calls, for one call of the class, or between an agent's calls."""
    memory: Annotated[ByteSize, Field(ge=64 * 2**20)] = ByteSize(2 * 2**30)
    """Memory that one episode's code and programs may take, such as `2GiB`."""

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.command)

    @property
    def gives_rewards(self) -> bool:
        """Whether the user's code plays each episode, and may score it."""
        return bool(self.name) or self.has_agent

    @model_validator(mode="after")
    def _has_an_effect(self, info: ValidationInfo) -> Self:
        if (info.context or {}).get("is_partial"):
            return self
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.agent and self.command:
            raise ValueError("agent and command each play the whole episode. Keep one")
        if self.args and not (self.name or self.agent):
            raise ValueError("args are for a class or an agent. Set environment.name")
        if self.has_agent and (odd := changed & _OF_TURNS):
            raise ValueError(f"{min(odd)} has no effect on an agent, which runs its own loop")
        if self.has_agent:
            return self
        if odd := changed & _OF_AGENTS:
            raise ValueError(f"{min(odd)} needs environment.agent or environment.command")
        if self.tool_format and not self.tools:
            raise ValueError("tool_format needs environment.tools")
        if changed and not (self.name or self.tools):
            raise ValueError(f"{min(changed)} needs environment.tools or environment.name")
        return self
