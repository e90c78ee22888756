"""From texts to token sequences: words and their pieces, and windows over long texts."""
