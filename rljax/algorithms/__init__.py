"""The built-in estimators and losses, as plug-ins, and the path from scores to advantages."""
