"""`specdec serve`: LibreTranslate's and OpenAI's routes and a page, over one Generator."""
