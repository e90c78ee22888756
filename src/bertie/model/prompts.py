"""The prompts of published embedding models whose cards ask for them, and whose files omit them."""

import re
from pathlib import Path

from bertie.model.folder import ModelFolder

_PASSAGES = "Represent this sentence for searching relevant passages: "
# A pattern for the last part of a model's name, with its prompts for queries and for documents.
_KNOWN = (
    (r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?", "query: ", "passage: "),
    (r"bge-(small|base|large)-en(-v1\.5)?", _PASSAGES, ""),
    (r"bge-(small|base|large)-zh(-v1\.5)?", "为这个句子生成表示以用于检索相关文章\uff1a", ""),
    (r"snowflake-arctic-embed-(xs|s|m|l|m-v1\.5)", _PASSAGES, ""),
    (r"mxbai-embed-large-v1", _PASSAGES, ""),
    (r"modernbert-embed-(base|large)", "search_query: ", "search_document: "),
)


def known_prompts(folder: ModelFolder) -> dict[str, str]:
    """A model's prompts, by side. Empty for one that is not in the table, or that we trained."""
    if folder.exported or "task" in folder.own:
        return dict((folder.exported or {}).get("prompts", {}))
    # A copy in a folder is known by that folder's name, or by the one that its config recalls.
    recalled = folder.stored.get("_name_or_path")
    places = (folder.name.partition("@")[0], folder.path.resolve(), recalled)
    names = [Path(str(place)).name.lower() for place in places]
    for pattern, query, document in _KNOWN:
        if any(re.fullmatch(pattern, name) for name in names):
            return {"query": query, "document": document}
    return {}


def usual_prompt(folder: ModelFolder) -> str:
    """E5's card asks for the query's prompt on every text, where there are no two sides."""
    prompt = known_prompts(folder).get("query")
    return prompt if prompt == "query: " else ""
