"""What recipes name, written as plug-ins, and the steps from scores to advantages."""
