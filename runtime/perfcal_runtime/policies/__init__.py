"""Scheduling policies, by name."""

from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.errors import InputError
from perfcal_runtime.policies.dmda import Dm, Dmda, Dmdas
from perfcal_runtime.policies.eager import Eager, WorkStealing
from perfcal_runtime.policies.plan import PlanPolicy

POLICIES: dict[str, type[Policy]] = {
    "eager": Eager,
    "ws": WorkStealing,
    "dm": Dm,
    "dmda": Dmda,
    "dmdas": Dmdas,
    "plan": PlanPolicy,
}
DEFAULT = "dmdas"


def make_policy(policy: str | Policy | None) -> Policy:
    if isinstance(policy, Policy):
        return policy
    name = DEFAULT if policy is None else str(policy).lower()
    if name not in POLICIES:
        raise InputError(
            f"unknown policy {policy!r}: use {', '.join(POLICIES)}, or an instance of Policy"
        )
    return POLICIES[name]()


def policy_name(policy: Policy) -> str:
    names = {kind: name for name, kind in POLICIES.items()}
    return names.get(type(policy), type(policy).__name__)
