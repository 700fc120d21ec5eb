"""Tests any verifier on completions whose true label is known, before a GPU-hour is spent on it."""

from rlvr_kit.verifiers.audit.probes import Probe, math_probes
from rlvr_kit.verifiers.audit.report import Case, Report
from rlvr_kit.verifiers.audit.running import audit

__all__ = ["Case", "Probe", "Report", "audit", "math_probes"]
