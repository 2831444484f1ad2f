"""Removes work that changes no result from Triton's interpreter, where it takes over half of the time."""

import dataclasses

from triton.runtime import interpreter


def remove_redundant_work():
    builder = interpreter.interpreter_builder
    # Without `debug`, the overflow condition of each integer operation is computed and then discarded.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches `triton.language` again. Once per launch and module is enough.
    patched_modules = set()
    patch_language, launch_kernel = interpreter._patch_lang, interpreter.InterpretedFunction.run

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_unpatched_kernel(*arguments, **options):
        patched_modules.clear()
        return launch_kernel(*arguments, **options)

    interpreter._patch_lang = patch_language_once
    interpreter.InterpretedFunction.run = launch_unpatched_kernel
