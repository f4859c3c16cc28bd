"""Makes transformers' `generate` fast for models with packed weights on a GPU. docs/generating.md says what runs where.

transformers prepares every call as usual. Only its decoding loop is replaced, or given a faster model. The loops
build on the layers here, so they are imported only when they are first used.
"""

from typing import Any

from qgen.torch.patching import Method, around


@around("transformers.generation.utils.GenerationMixin._sample")
def _sample(original: Method, model: Any, input_ids: Any, **settings: Any) -> Any:
    from qgen.models.generation import fused, replay

    if request := fused.request_for(model, input_ids, **settings):
        return request.run()
    return replay.decode(original, model, input_ids, **settings)


@around("transformers.generation.utils.GenerationMixin._beam_search")
def _beam_search(original: Method, model: Any, input_ids: Any, **settings: Any) -> Any:
    from qgen.models.generation import replay

    return replay.decode(original, model, input_ids, **settings)


@around("transformers.generation.utils.GenerationMixin.generate")
def _generate(original: Method, model: Any, *arguments: Any, **options: Any) -> Any:
    from qgen.models.generation import head_start

    with head_start.reading_ahead(model, arguments, options):
        return original(model, *arguments, **options)
