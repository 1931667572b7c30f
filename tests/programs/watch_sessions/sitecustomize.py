"""With this folder on the path, every process prints the settings of each Session that it opens."""

import os

import wrapt


@wrapt.when_imported("tensorflow.python.client.session")
def watch(session):
    at_import = os.environ.get("TF_ENABLE_ONEDNN_OPTS")

    @wrapt.patch_function_wrapper(session, "BaseSession.__init__")
    def opening(original, sess, args, kwargs):
        from graphsync import compat

        original(*args, **kwargs)
        options = sess._config.graph_options
        settings = {
            "onednn": at_import,
            "jit": options.optimizer_options.global_jit_level,
            "mixed": options.rewrite_options.auto_mixed_precision,
            **compat.switches(),
        }
        print(f"settings of {os.getpid()}: {settings}", flush=True)
