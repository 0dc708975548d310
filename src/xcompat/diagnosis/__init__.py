"""A log's text to the cause of its failure and the fix. Needs neither torch nor a network."""

from xcompat.diagnosis.explaining import Diagnosis, Explanation, examine_stream, explain, explain_stream

__all__ = ["Diagnosis", "Explanation", "examine_stream", "explain", "explain_stream"]
