"""What replicas must do with pictures, wherever they run."""

from contextlib import chdir

from tests.support.media import assert_media_matches, media_engine, media_prompt, plain_tokens
from tests.support.pictures import picture_file
from tests.support.replicas import generate_on_each, tokens_by_replica
from tests.support.seeing import IDEFICS3
from tests.support.towers import save_media_model

FILES = [picture_file(56, 40, seed) for seed in range(4)]
_TWO_PICTURES_GB = 2 * 5 * 16 * 16 * 3 / 2**30


def seeing_pair(folder, **keywords):
    """A replica keeps the pixels of two pictures. Only this process can follow the allowed path."""
    model = save_media_model(IDEFICS3, folder)
    keywords |= {"mm_processor_cache_gb": _TWO_PICTURES_GB, "allowed_local_media_path": "."}
    with chdir(folder):
        return model, media_engine(model, data_parallel_size=2, **keywords)


def assert_each_sees(llm, model):
    prompts = [media_prompt(model, "Look: {}", file) for file in FILES[:2]]
    assert_media_matches(model, prompts, generate_on_each(llm, prompts, plain_tokens(1)))


def assert_chats_stay_on_their_replicas(llm, model):
    """Two have the same text, and each turn adds a picture."""
    (path := model.folder / "picture.png").write_bytes(FILES[0])
    homes = {}
    for turn in (1, 2, 3):
        for chat in (0, 1) if turn % 2 else (1, 0):
            files = FILES[chat : chat + turn]
            prompt = media_prompt(model, "{} and what of this one? " * turn, *files)
            given = [path.as_uri() if file == FILES[0] else file for file in files]
            before, sent = tokens_by_replica(llm), prompt | {"multi_modal_data": {"image": given}}
            [output] = llm.generate(sent, plain_tokens(1), use_tqdm=False)
            assert_media_matches(model, [prompt], [output])
            assert (output.num_cached_tokens > 0) == (turn > 1)
            home = [now > then for now, then in zip(tokens_by_replica(llm), before, strict=True)]
            assert home == homes.setdefault(chat, home)
    assert homes[0] != homes[1]
