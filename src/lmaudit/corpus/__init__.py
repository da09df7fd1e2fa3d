"""From a user's text to five partitions with a manifest.

readers          bytes on disk -> records
documents        records -> documents
local, hub       files, or a streamed data set -> a document store
document_store   one deduplicated copy of the documents, and the role of each
sources          one or several document stores -> one set of documents
selection        caps, weights (domains), near_duplicates and short_duplicates -> each role's documents
fitting_text     all text of `tok_fit`, without its cap, in shards
load, manifest   all of these -> a Corpus of Partitions
test_split       the only access to the `test` text
"""

from lmaudit.corpus.documents import read_documents
from lmaudit.corpus.load import Corpus, load_corpus
from lmaudit.corpus.manifest import Manifest
from lmaudit.corpus.partition import Partition
from lmaudit.corpus.readers.records import Document

__all__ = ["Corpus", "Document", "Manifest", "Partition", "load_corpus", "read_documents"]
