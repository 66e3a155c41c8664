"""The built-in estimators and losses as plug-ins, their loader, and the making of a batch."""
