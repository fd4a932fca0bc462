"""OpenAI's completion routes over an engine."""
