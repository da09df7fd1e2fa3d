"""Direct implementations of boundary markers and MinGram, as references."""

import math
from collections import Counter
from itertools import groupby

import regex
from tokenization import naive_bpe

MARKER, TITLE_CODE, UPPER_CODE = "\x01", "\x02", "\x03"
SCRIPTS = ("Latin", "Cyrillic", "Greek", "Devanagari")
ESCAPED = str.maketrans(
    {"\x10": "\x10\x11", "\x01": "\x10\x12", "\x02": "\x10\x13", "\x03": "\x10\x14", "\x04": "\x10\x15"}
)
CLASSES = {
    "word": "|".join(rf"\p{{{script}}}" for script in SCRIPTS),
    "punctuation": r"[\p{P}\p{S}\p{Cf}]",
    "digits": r"\p{N}",
    "whitespace": r"\s",
    "unspaced": r"\p{L}",
    "other": r"(?s).",
}
MARKED = {
    "words": {"word"},
    "punctuation": {"word", "punctuation"},
    "digits": {"word", "punctuation", "digits"},
}


def classify_character(character):
    return next(name for name, pattern in CLASSES.items() if regex.match(pattern, character))


def find_script(character):
    return next(script for script in SCRIPTS if regex.match(rf"\p{{{script}}}", character))


def split_marked(text, marked, capitals=""):
    """Return the pretokens of `text`, with their markers."""
    units = [(name, "".join(run)) for name, run in groupby(text.translate(ESCAPED), classify_character)]
    deleted = {
        index
        for index in range(1, len(units) - 1)
        if units[index][1] == " " and {units[index - 1][0], units[index + 1][0]} <= MARKED[marked]
    }
    pretokens = []
    for index, (name, unit) in enumerate(units):
        if name == "word":
            code = ""
            if unit[0] in capitals and not any(map(str.isupper, unit[1:])):
                code, unit = TITLE_CODE, unit[0].lower() + unit[1:]
            elif set(unit) <= set(capitals) and len(unit) <= 32:
                code, unit = UPPER_CODE, "".join(map(str.lower, unit))
            runs = ["".join(run) for _, run in groupby(unit, find_script)]
            runs[0] = code + MARKER + runs[0]
            runs[-1] += MARKER
            pretokens += runs
        elif index not in deleted:
            pretokens.append(MARKER * (index - 1 in deleted) + unit + MARKER * (index + 1 in deleted))
    return pretokens


def fit_pieces(pretokens, characters, limit):
    """Return the pieces of BPE over ASCII and `characters`, and the ids of `pretokens`."""
    pieces = [*map(chr, range(128)), *(f"<0x{byte:02X}>" for byte in range(128, 256)), *characters]
    symbols = [list(map(pieces.index, pretoken)) for pretoken in pretokens]
    for pair in naive_bpe.fit_merges(symbols, limit, len(pieces)):
        symbols = [naive_bpe.replace_pair(pretoken, pair, len(pieces)) for pretoken in symbols]
        pieces.append(pieces[pair[0]] + pieces[pair[1]])
    return pieces, [token for pretoken in symbols for token in pretoken]


def segment_fewest(pretoken, scores):
    """Return the fewest pieces; ties go to the highest sum of `scores`, then to the longest last piece."""
    paths = [[]]
    for end in range(1, len(pretoken) + 1):
        candidates = [
            [*paths[start], pretoken[start:end]] for start in range(end) if pretoken[start:end] in scores
        ]
        paths.append(min(candidates, key=lambda path: (len(path), -sum(map(scores.get, path)))))
    return paths[-1]


def fit_mingram(pretokens, characters, learned_count, overshoot):
    """Return the log probability of each piece, in steps of 1/64."""
    pieces, ids = fit_pieces(pretokens, characters, int(overshoot * learned_count))
    base, learned = pieces[: 256 + len(characters)], pieces[256 + len(characters) :]
    counts = Counter(pieces[index] for index in ids)

    def compute_scores():
        total = sum(max(1, counts[piece]) for piece in base + learned)
        return {piece: round(64 * math.log(max(1, counts[piece]) / total)) for piece in base + learned}

    for iteration in range(4):
        scores = compute_scores()
        counts = Counter(piece for pretoken in pretokens for piece in segment_fewest(pretoken, scores))
        most_frequent = sorted(learned, key=lambda piece: -counts[piece])[:learned_count]
        learned = [piece for piece in learned if piece in most_frequent or (iteration == 0 and counts[piece])]
    return compute_scores()
