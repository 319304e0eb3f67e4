"""Models on disk: our own file, Hugging Face folders and @genai-fi/nanogpt zips. Each is read into a `Stored`."""
