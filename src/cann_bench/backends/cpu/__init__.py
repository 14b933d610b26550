"""The CPU back end. docs/architecture.md describes its structure."""
