import json
import random
from itertools import product

import pytest
import tiktoken
from small_tokenizers import write_bpe

from lmaudit.health.reachability import find_unreachable_types
from lmaudit.tokenization import load_tokenizer
from lmaudit.tokenization.export.rank_file import build_rank_file

TEXTS = ["".join(letters) for length in range(1, 8) for letters in product("ab ", repeat=length)]


@pytest.mark.both_tokenizers
@pytest.mark.parametrize("seed", range(6))
def test_random_merges_agree_with_exhaustive_encoding(store, tmp_path, seed):
    generator, types, merges = random.Random(seed), [b"a", b"b", b" "], []
    while len(merges) < 25:
        left, right = generator.choices(types, k=2)
        if left + right not in types and len(left + right) <= 5:
            types.append(left + right)
            merges.append((left, right))
    tokenizer = load_tokenizer(write_bpe(tmp_path, merges, [None, "gpt2", "a+b?"][seed % 3]))
    expected = [ids.tolist() for ids in tokenizer.encode(TEXTS)]

    rank_file = build_rank_file(json.loads(tokenizer.content))
    encoding = tiktoken.Encoding(
        "", pat_str=rank_file.pattern, mergeable_ranks=rank_file.ranks, special_tokens={}
    )
    assert list(map(encoding.encode, TEXTS)) == expected

    merged_ids = set(range(256, tokenizer.vocab_size))
    assert set(find_unreachable_types(tokenizer, merged_ids, store)) == merged_ids.difference(*expected)
