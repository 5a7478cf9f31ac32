"""The interface of an implementation: one kernel family's way to compute a problem, with all of its decisions."""

import abc
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from tensorcore.ops.epilogue import Epilogue
from tensorcore.runtime.plan import Plan
from tensorcore.tuning.database import get_database
from tensorcore.tuning.problems import describe_value

#: Inside `tc.autotune()`, a function that stores the best configuration for (implementation, plan, problem, key).
current_tuner: ContextVar[Callable[["Implementation", Plan, Any, str], None] | None] = ContextVar("tuner", default=None)


class Implementation[Problem, Config](abc.ABC):
    """A problem holds its target, its tensors and `out`. An implementation computes every field, or refuses it."""

    name: str
    #: None for an implementation with nothing to configure.
    config_type: type | None = None

    @abc.abstractmethod
    def get_unsupported_reason(self, problem: Problem) -> Exception | None:
        """Return the error that `plan` would raise for `problem`, if any."""

    def can_implement(self, problem: Problem) -> bool:
        return self.get_unsupported_reason(problem) is None

    def list_configs(self, problem: Problem) -> list[Config]:
        """Return the candidates for `problem`. Any of them gives a correct result."""
        return []

    def select_config(self, problem: Problem) -> Config | None:
        """Return the candidate that is expected to be fastest."""
        return next(iter(self.list_configs(problem)), None)

    def resolve_config(self, plan: Plan, problem: Problem) -> Config | None:
        """Return the tuned configuration if one is stored and is still a candidate, and otherwise the selected one."""
        tune_problem = current_tuner.get() if plan.allows_tuning else None
        if self.config_type and (tune_problem or get_database().get_entries(plan.target)):
            tuned_problem = _drop_incidental_steps(problem)
            key = f"{self.name}{describe_value(tuned_problem)}"
            if tune_problem:
                tune_problem(self, plan, tuned_problem, key)
            if entry := get_database().get_entries(plan.target).get(key):
                for config in self.list_configs(problem):
                    if repr(config) == entry.config:
                        return config
        return self.select_config(problem)

    def pack_weights(self, plan: Plan, problem: Problem) -> Problem:
        """Return `problem` with its weights in the layout that the kernel reads."""
        return problem

    def plan(self, plan: Plan, problem: Problem, config: Config | None = None) -> None:
        """Add the launches that compute `problem`, whose weights are in their natural layout."""
        if reason := self.get_unsupported_reason(problem):
            raise reason
        if config is not None and type(config) is not self.config_type:
            raise ValueError(f"{config} does not configure the {self.name} algorithm")
        problem = self.pack_weights(plan, problem)
        self.plan_launches(plan, problem, config or self.resolve_config(plan, problem))  # type: ignore[arg-type]

    @abc.abstractmethod
    def plan_launches(self, plan: Plan, problem: Problem, config: Config) -> None:
        """Add the launches for a supported problem with packed weights."""


def _drop_incidental_steps(problem: Any) -> Any:
    """Calls with and without a bias or ReLU share a kernel, and so a tuned configuration.

    A user's function is dropped too, because it may index memory with its arguments, and tuning uses random data.
    """
    epilogue = getattr(problem, "epilogue", None)
    if not isinstance(epilogue, Epilogue):
        return problem
    epilogue = replace(
        epilogue,
        bias=epilogue.bias if epilogue.scale else None,
        activation=None if epilogue.activation == "relu" else epilogue.activation,
        final_steps=(),
        function=None,
        first_row=0,
    )
    return replace(problem, epilogue=epilogue)
