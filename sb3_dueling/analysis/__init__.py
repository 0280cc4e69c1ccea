"""Analysis of trained agents: value diagnostics, saliency, export, studies and their pages."""

from sb3_dueling.analysis.explanation import explain
from sb3_dueling.analysis.export import export_onnx, export_zip
from sb3_dueling.analysis.saliency_maps import saliency
from sb3_dueling.analysis.study.runner import run_study
from sb3_dueling.analysis.values import OverestimationCallback, ValueReport, measure_values

__all__ = [
    "OverestimationCallback",
    "ValueReport",
    "explain",
    "export_onnx",
    "export_zip",
    "measure_values",
    "run_study",
    "saliency",
]
