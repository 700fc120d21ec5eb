"""The math verifier, and its three steps: `extract`, then `normalise`, then `compare`."""

from rlvr_kit.verifiers.extract import extract
from rlvr_kit.verifiers.math.comparing import compare
from rlvr_kit.verifiers.math.normalising import Answer, normalise, read_reference
from rlvr_kit.verifiers.math.rejection import Rejected
from rlvr_kit.verifiers.math.verifier import MathVerifier

__all__ = ["Answer", "MathVerifier", "Rejected", "compare", "extract", "normalise", "read_reference"]
