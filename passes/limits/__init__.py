"""The limits that vendors document, as questions about a node. A target gives their numbers."""
