"""From the words of `tpcc tune` to its run."""

import tempfile
import warnings
from pathlib import Path

from tpcc.command_line import say
from tpcc.errors import BadInputError
from tpcc.loading import count_ranks
from tpcc.pretrained import Pretrained, Record
from tpcc.ranks import is_first_rank, is_launched
from tpcc.tuning.corpus import Corpus, read_corpus
from tpcc.tuning.folder import check_folder
from tpcc.tuning.launch import run_on_ranks
from tpcc.tuning.options import Options, read_options
from tpcc.tuning.preview import describe_data, preview
from tpcc.tuning.run import Run


def _check_same_data(options: Options, corpus: Corpus, earlier: Record | None) -> None:
    if earlier and earlier.data != corpus.checksum and "allow_changes" not in options:
        raise BadInputError(
            "cannot resume: the data, its template or its length gives other tokens than before; "
            "to go on all the same, add --allow-changes"
        )


def main(words: list[str]) -> int:
    options, earlier = read_options(words)
    quiet = "quiet" in options or not is_first_rank()
    model = Pretrained(options["model"], options.get("base"))
    if "preview" not in options:
        check_folder(options, model)
    if "generate" not in model.graph:
        raise BadInputError(f"{options['model']} is not a language model; for a classifier, see `tpcc train`")
    starts_ranks = count_ranks(options) > 1 and not is_launched() and "preview" not in options
    with warnings.catch_warnings():
        if starts_ranks:  # they find the tokens cached, and the first gives the warnings
            warnings.simplefilter("ignore")
        corpus = read_corpus(options, model.vocabulary, int(model.graph["dims"]["P"]), quiet)
    if "preview" in options:
        preview(corpus.training.data, model.vocabulary, options["preview"], corpus.max_length)
        return 0
    _check_same_data(options, corpus, earlier)
    if starts_ranks:
        return run_on_ranks(count_ranks(options), words)

    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options, model, corpus, Path(scratch), quiet)
        if not quiet:
            held_out = f"; {len(corpus.held_out.rows):,} to evaluate on" if corpus.held_out else ""
            say(f"data      {describe_data(corpus.training.data, corpus.max_length)}{held_out}")
            run.describe()
        run.train()
    if not quiet:
        say(f"saved {options['output']}; try it with `tpcc chat {options['output']}`")
    return 0
