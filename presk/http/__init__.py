"""OpenAI's protocol over HTTP. It needs the extra `http`."""
