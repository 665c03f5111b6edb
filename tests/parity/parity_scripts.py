"""Scripts that must print the same whether `stage` is vacate's decorator or does nothing.

A line `# file: NAME` starts another file beside the script. Each table needs the libraries of one environment.
"""

STANDARD = {
    "module settings": """
        import pathlib, settings, work
        settings.RATE, settings.HOME = 5, pathlib.Path("/data")
        settings.LAYERS.append(64)
        settings.CONFIG.depth = 3
        settings.MIXED["rate"] = 7
        settings.Defaults.momentum = 0.5
        settings.MODE = settings.Mode.FAST
        settings.TABLE["b"] = 2
        settings.VOCABULARY = [str(number) for number in range(300_000)]
        settings.REQUEST.set("abc")
        work.configure(9)
        print(stage(work.everything)())
        print(stage(work.imports_late)(), stage(work.by_name)("RATE"), stage(lambda module: module.RATE)(settings))
        print(stage(lambda model: model.step())(work.Model()), stage(lambda f: f())(work.imports_late))
        print(list(stage(lambda model: model.step()).map([work.Model(), work.Model()])))
        # file: settings.py
        import contextvars, dataclasses, enum, pathlib, threading
        Mode = enum.Enum("Mode", "SLOW FAST")
        @dataclasses.dataclass
        class Config:
            depth: int = 1
        class Defaults:
            momentum = 0.9
        RATE, HOME, LAYERS, CONFIG, MODE, VOCABULARY = 0.1, pathlib.Path("."), [8], Config(), Mode.SLOW, None
        MIXED, TABLE, MISSING = {"rate": 1, "lock": threading.Lock()}, {"a": 1}, object()
        REQUEST = contextvars.ContextVar("request", default=None)
        look_up = TABLE.get
        # file: work.py
        import settings
        from settings import CONFIG, MISSING, RATE, look_up
        LEVEL = 0
        def configure(level):
            global LEVEL
            LEVEL = level
        def everything(layers=settings.LAYERS, nothing=MISSING):
            own = RATE, LEVEL, CONFIG, CONFIG is settings.CONFIG, layers, nothing is MISSING, look_up("b")
            more = settings.MIXED["rate"], settings.Defaults.momentum, len(settings.VOCABULARY), settings.REQUEST.get()
            return own, settings.RATE, settings.HOME, settings.MODE, more
        def imports_late():
            from settings import RATE
            return RATE
        def by_name(name):
            return getattr(settings, name)
        class Model:
            def step(self):
                return settings.RATE
    """,
    "aliases, sentinels and odd records": """
        import work
        work.log(0), work.draw(), work.predict(1), work.shuffle()
        work.CONFIG["rate"] = work.WEIGHTS["a", "b"] = work.STEPS[0]["scale"] = 5
        work.Class.rate = work.WRAPPED._all["rate"] = 5
        work.get_settings()["rate"] = 5
        work.REBOUND = {"rate": 7}
        print(stage(work.look)(), stage(work.draw)(), stage(work.draw)())
        # file: work.py
        import collections, functools, random, threading, numpy as np
        class Wrapper:
            def __init__(self, items):
                self._all = items
            def __getattr__(self, name):
                return self._all[name]
        class Class:
            rate = 1
            def __new__(cls, name):
                return super().__new__(cls)
        class Auto:
            pass
        AUTO, SEEN, ONLY, WRAPPED = Auto(), [], Class("only"), Wrapper({"rate": 1})
        CONFIG, WEIGHTS = {"batch": AUTO, "rate": 1}, collections.defaultdict(lambda: 1)
        STEPS = [{"scale": 1}, lambda: 1]
        REBOUND = DEFAULTS = {"rate": 1}
        log, rate = (lambda to: lambda one: to.append(one))(SEEN), functools.partial(dict.get, CONFIG, "rate")
        draw = (lambda own: lambda: own.random())(random.Random(0))
        labels = np.arange(2000)
        rows, _models, _loaded = np.repeat(labels[:, None], 100, 1), {}, False
        get_settings = functools.cache(lambda: {"rate": 1})
        def shuffle():
            global rows, labels
            rows, labels = rows[::-1].copy(), labels[::-1].copy()
        def predict(x):
            global _loaded
            if not _loaded:
                _models["a"], _loaded = threading.Lock(), True
            return _models["a"].locked()
        def look(name="rate"):
            log(get_settings())
            own = SEEN, CONFIG["batch"] is AUTO, rate(), WEIGHTS["a", "b"], WEIGHTS[0], STEPS[0], REBOUND, DEFAULTS
            return own, getattr(Class, name), bool(ONLY), WRAPPED.rate, predict(1), (rows[:, 0] == labels).all()
    """,
    "a handle that the caller has opened": """
        import store
        print(store.read(), stage(store.read)(), stage(store.registered)())
        # file: store.py
        import threading, plugin, registry
        _lock, _opened = None, False
        def read():
            global _lock, _opened
            if not _opened:
                _lock, _opened = threading.Lock(), True
            return _lock.locked()
        def registered():
            return registry.NAMES
        # file: registry.py
        NAMES = []
        # file: plugin.py
        import registry
        registry.NAMES.append("plugin")
    """,
    "large arrays and fitted models": """
        import numpy as np, work
        warm = stage(work.look, keep_warm=60)
        print(warm())
        work.CHANGED[12345], work.REBOUND, work.LABELS[0] = 7, np.ones(1 << 18), "first"
        work.MODEL.fit([[0], [1]], [2, 4])
        print(stage(work.look)(), warm())
        work.CHANGED[12345] = 8
        print(warm())
        work.LABELS[1] = "second"
        print(warm())
        # file: work.py
        import numpy as np, sklearn.dummy
        CHANGED, REBOUND, LABELS = np.zeros(1 << 18), np.zeros(1 << 18), ["label"] * (1 << 18)
        MODEL = sklearn.dummy.DummyRegressor()
        def look():
            return CHANGED.sum(), REBOUND.sum(), LABELS[:2], getattr(MODEL, "constant_", None)
    """,
    "functions that are rebound, and items that are deleted": """
        import functools, math, os, work
        def own(x):
            return x * FACTOR
        FACTOR, original, warm = 100, work.helper, stage(work.look, keep_warm=60)
        for function in (abs, own, lambda x: own(x) + 1, functools.partial(pow, 2), work.other, work.Model.make):
            work.FN = function
            print(stage(work.look)(), warm())
        work.helper, work.SCALE, work.backend = lambda: original() + 1, work.scale_by(3), math
        work.Model.step, work.TABLE["new"] = lambda self: "patched", own
        work.HOOKS.append(lambda: "hook")
        del work.TABLE["dropped"], work.TABLE["lock"]
        os.environ["LEVEL"] = "later"
        print(stage(work.look)(), warm())
        # file: work.py
        import functools, os, threading, cmath as backend
        def other(x):
            return -x * 2
        def helper():
            return 1
        def scale_by(factor):
            return lambda x: x * factor
        class Model:
            @classmethod
            def make(cls, x):
                return x + 5
            def step(self):
                return "own"
        FN, SCALE, HOOKS = (lambda x: x), scale_by(2), []
        TABLE = {"kept": lambda: 0, "dropped": 1, "lock": threading.Lock()}
        level = functools.cache(lambda: os.environ.get("LEVEL"))
        level()
        def look():
            found = FN(-3), helper(), SCALE(1), backend.sqrt(4), Model().step(), sorted(TABLE)
            return found, [hook() for hook in HOOKS], level()
    """,
    "registries, loaders and odd places": """
        import logging, plugin, work
        work.log, work.CONFIG.rate, work.helper.rate, work.SCALE = logging.getLogger("x"), 9, 9, work.scale_by(9)
        print(work.look(), stage(work.look)())
        # file: work.py
        import dataclasses, functools, threading
        @dataclasses.dataclass(slots=True)
        class Config:
            rate: int
            lock: object
        class Holder:
            model = name = None
            def _load(self):
                self.model = threading.Lock()
            def get(self, name):
                if self.name != name:
                    self._load()
                    self.name = name
                return self.model
        def helper():
            return helper.rate
        def scale_by(factor):
            return lambda x, factor=factor: x * factor
        @functools.singledispatch
        def kind(value):
            return "default"
        helper.rate, log, CONFIG, HOLDER, SCALE = 1, None, Config(1, threading.Lock()), Holder(), scale_by(1)
        STATE, REGISTRY = {"model": None, "loaded": False}, {}
        def load():
            if not STATE["loaded"]:
                STATE["model"], STATE["loaded"] = threading.Lock(), True
            return STATE["model"]
        def look():
            models = load().locked(), HOLDER.get("a").locked()
            return models, log.name, CONFIG.rate, helper(), SCALE(2), kind(1), REGISTRY["one"]()
        # file: plugin.py
        import work
        work.REGISTRY["one"] = lambda: 1
        work.kind.register(int, lambda value: "int")
    """,
    "global generators": """
        import asyncio, random, numpy as np
        def draw():
            return random.random(), random.gauss(), np.random.rand(), np.random.normal(), sequence.spawn(1)[0].spawn_key
        sequence, nothing = np.random.SeedSequence(0), stage(lambda _=0: None)
        random.seed(0), np.random.seed(0)
        nothing(), nothing.map(range(3)), stage(abs, keep_warm=60)(1)
        print(np.random.permutation(9), random.random())
        for call in (stage(draw), stage(draw, keep_warm=60)):
            print(call(), call(), draw(), call(), asyncio.run(call.aio()))
            stage(lambda: np.random.seed(5))()
            print(call())
        with stage(lambda: draw).session() as call:
            print(call(), draw(), call())
        async def meanwhile():
            calls = asyncio.gather(nothing.aio(), nothing.aio())
            await asyncio.sleep(0)
            print(random.random(), await calls, random.random(), np.random.rand())
        asyncio.run(meanwhile())
    """,
    "globals that only a text names": """
        import duckdb, pandas as pd, work
        LEAST, CHOSEN, orders, work.MOST = 2, [1, 3], pd.DataFrame({"a": [1, 2, 3]}), 2
        QUERY = "select sum(a) from orders"
        print(stage(lambda frame: frame.query("a >= @LEAST and a in @CHOSEN").a.tolist())(orders))
        print(stage(lambda: duckdb.sql("select max(a) from orders").fetchall())())
        print(stage(lambda: duckdb.execute(QUERY).fetchall())(), stage(work.few)(orders))
        # file: work.py
        MOST = 1
        def few(frame):
            return len(frame.query("a <= @MOST"))
    """,
    "hydra": """
        import importlib, os, sys, hydra, work
        from hydra.core.hydra_config import HydraConfig
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("script", lambda: "script")
        def look(config):
            job, path = HydraConfig.get().job, os.path.relpath(hydra.utils.to_absolute_path("data"))
            made = hydra.utils.instantiate({"_target_": "late.name"})
            return job.num, job.override_dirname, path, OmegaConf.to_container(config, resolve=True), made
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(config):
            importlib.import_module("late")
            print("look:", stage(look)(config), stage(look, keep_warm=60)(config), stage(work.name)(config))
        sys.argv += ["--multirun", "rate=1,2", "hydra.job.chdir=true", "hydra/hydra_logging=disabled"]
        main()
        # file: config.yaml
        rate: 0
        texts: ["${script:}", "${module:}", "${late:}", "${hydra:job.name}", "${now:now}"]
        # file: work.py
        from omegaconf import OmegaConf
        def resolve():
            return "module"
        OmegaConf.register_new_resolver("module", resolve)
        def name(config):
            return config.texts[1]
        # file: late.py
        from omegaconf import OmegaConf
        OmegaConf.register_new_resolver("late", lambda: "late")
        def name():
            return "late"
    """,
    "warm worker": """
        import os, shutil, numpy as np, work
        os.mkdir("here"), os.chdir("here")
        call = stage(work.look, keep_warm=60)
        for rate, action in [(1, "warn"), (2, "raise"), (2, "ignore"), (2, "warn"), (1, "warn")]:
            os.chdir(".."), shutil.rmtree("here"), os.mkdir("here"), os.chdir("here")
            open(action, "w").close()
            work.RATE = rate
            with np.errstate(divide=action):
                print(call())
        # file: work.py
        import os, numpy as np
        RATE = 0
        def look():
            found = RATE, np.geterr()["divide"], os.listdir()
            os.chdir("/") if "VACATE_OUTPUT_DIR" in os.environ else None
            return found
    """,
    "numpy, decimal, pandas and scikit-learn": """
        import asyncio, decimal, numpy as np, pandas as pd, sklearn, work
        np.seterr(divide="raise", over="warn")  # the second overrules the module's top level
        np.set_printoptions(precision=2)
        decimal.getcontext().prec = 5
        pd.set_option("display.precision", 1)
        sklearn.set_config(transform_output="pandas")
        print(stage(work.look)())
        with sklearn.config_context(assume_finite=True):
            print(asyncio.run(stage(work.look).aio()))
        # file: work.py
        import decimal, numpy as np
        np.seterr(over="ignore")
        def look():
            import pandas as pd, sklearn
            texts = str(np.array([1 / 3])), str(decimal.Decimal(1) / 3), str(pd.Series([1 / 3]))
            return np.geterr(), texts, sklearn.get_config()
    """,
    "absl": """
        from absl import app, flags
        import work
        FLAGS = flags.FLAGS
        EPOCHS = flags.DEFINE_integer("epochs", 1, "")
        flags.DEFINE_string("name", "plain", "")
        def main(_):
            print(stage(lambda: (FLAGS.epochs, EPOCHS.value, FLAGS.name, FLAGS.rate))(), stage(work.rate)())
        app.run(main, ["script", "--epochs=3", "--rate=5"])
        # file: work.py
        from absl import flags
        flags.DEFINE_float("rate", 0.1, "")
        def rate():
            return flags.FLAGS.rate
    """,
    "generator objects": """
        import random, numpy as np, work
        rng, legacy, own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        def draw(given):
            return given.random(), rng.random(), legacy.normal(), own.gauss(), rng.spawn(1)[0].random(), work.draw()
        def fail():
            raise ValueError(rng.random())
        for options in ({}, {"keep_warm": 60}):
            for given in (rng, own, np.random.default_rng(1), rng):
                print(stage(draw, **options)(given), rng.random())
            try:
                stage(fail, **options)()
            except ValueError as error:
                print(error)
        with stage(work.Sampler).session(rng) as sampler:
            print(sampler.draw(), rng.random(), sampler.draw())
        print(legacy.normal(), own.random(), work.draw())
        print(list(stage(lambda one: one.random()).map([np.random.default_rng(seed) for seed in range(3)])))
        # file: work.py
        import numpy as np
        RNG = np.random.default_rng(7)
        def draw():
            return RNG.random()
        class Sampler:
            def __init__(self, rng):
                self.rng, self.first = rng, rng.random()
            def draw(self):
                return self.first, self.rng.random()
    """,
    "setup": """
        def load():
            global MODEL
            MODEL = [*globals().get("MODEL", ()), "loaded"]
        print(list(stage(lambda item: (item, MODEL), setup=load).map(range(3), concurrency=1)))
    """,
    "spawned pool": """
        import dataclasses, multiprocessing, numpy as np, settings
        @dataclasses.dataclass
        class Row:
            value: int
        def scale(row):
            return Row(row.value * settings.RATE), np.geterr()["divide"]
        @stage
        def work(method):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(scale, [Row(1), Row(2)])
        settings.RATE = 5
        np.seterr(divide="raise")
        if __name__ == "__main__":
            print(work("spawn"), work("forkserver"))
        # file: settings.py
        RATE = 1
    """,
}

TENSORFLOW = {
    "tensorflow and both keras": """
        import keras, tensorflow as tf, tf_keras
        keras.mixed_precision.set_global_policy("mixed_float16")
        tf_keras.backend.set_floatx("float64")
        tf.config.experimental.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.run_functions_eagerly(True)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.experimental.numpy.experimental_enable_numpy_behavior()
        keras.utils.set_random_seed(0)
        @stage
        def look():
            dtypes = keras.layers.Dense(1).compute_dtype, tf_keras.layers.Dense(1).dtype
            tf.random.normal([1])  # without a seed, determinism refuses this
            config = tf.config.functions_run_eagerly(), tf.config.experimental.tensor_float_32_execution_enabled()
            threads = tf.config.threading.get_inter_op_parallelism_threads()
            return dtypes, config, threads, tf.ones([2, 1]).T.shape.as_list()
        print(look())
    """,
    "random numbers": """
        import tensorflow as tf, tf_keras
        def draw():
            return float(tf.random.normal([])), float(tf_keras.layers.Dense(1)(tf.ones([1, 1]))[0, 0])
        for call in (stage(draw), stage(draw, keep_warm=60)):
            for _ in range(2):
                tf_keras.utils.set_random_seed(0)
                print(call(), call())
    """,
}

_LIGHTNING = """
    import os, pathlib, lightning, torch, place
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))
        def training_step(self, batch):
            pathlib.Path(f"rank-{self.global_rank}").write_text(f"{batch.tolist()} {place.RANK}")
            return ((self.weight - batch) ** 2).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    @stage
    def prepare():
        with open("prepared", "a") as file:
            file.write("once ")
        return torch.arange(4.0)
    @stage
    def train(data):
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=STRATEGY, max_epochs=1, **options)
        trainer.fit(model := Model(), torch.utils.data.DataLoader(data, batch_size=2))
        trainer.strategy.barrier()
        return round(model.weight.item(), 4)
    if __name__ == "__main__":
        weight = train(prepare())
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print("from here on:", weight, [pathlib.Path(f"rank-{rank}").read_text() for rank in (0, 1)])
            assert IS_PLAIN or pathlib.Path("prepared").read_text() == "once "
    # file: place.py
    import os
    RANK = os.environ.get("LOCAL_RANK", "0")
"""

FRAMEWORKS = {
    "lightning ddp": _LIGHTNING.replace("STRATEGY", "'ddp'"),
    "lightning ddp_spawn": _LIGHTNING.replace("STRATEGY", "'ddp_spawn'"),
    "torch spawn": """
        import pathlib, torch
        class Model:
            size = 3
        def rank(number, model):
            pathlib.Path(f"rank-{number}").write_text(f"{model.size} {torch.get_default_dtype()}")
        @stage
        def train():
            torch.multiprocessing.spawn(rank, (Model(),), nprocs=1)
            return pathlib.Path("rank-0").read_text()
        torch.set_default_dtype(torch.float64)
        if __name__ == "__main__":
            print(train())
    """,
    "torch": """
        import torch, work
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
        torch.set_num_threads(1)
        work.WEIGHTS = torch.tensor([2.0])
        generator = torch.Generator().manual_seed(0)
        for look in (stage(work.look), stage(work.look, keep_warm=60)):
            for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
                with context:
                    print(look(generator))
                print(look(generator))
        # file: work.py
        import torch
        WEIGHTS, LAYER = torch.ones(1), torch.nn.Linear(1, 1)
        def look(generator):
            out, new = LAYER(torch.ones(1, 1, dtype=torch.float32, device="cpu")), torch.ones(1)
            flags = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
            flags += (torch.get_num_threads(),)
            modes = out.dtype, out.requires_grad, out.is_inference(), torch.get_float32_matmul_precision()
            return flags, modes, new.dtype, new.device, WEIGHTS, torch.rand(1, generator=generator, device="cpu")
    """,
    "jax": """
        import jax, jax.numpy as jnp
        @stage
        def add(given):
            return float(jnp.array(1e9) + 1), str(given.dtype), jax.config.jax_default_matmul_precision
        with jax.enable_x64(True):
            print(add(jnp.ones(1)))
        print(add(jnp.ones(1)))
        jax.config.update("jax_enable_x64", True)
        with jax.default_matmul_precision("highest"):
            print(add(jnp.ones(1)))
    """,
    "a setting that is back at its default": """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax
        jax.config.update("jax_enable_x64", False)
        print(stage(lambda: str(jax.numpy.ones(1).dtype))())
    """,
    "torch's global generator": """
        import torch
        draw = lambda: (torch.rand(1), torch.nn.Linear(1, 1).bias.item(), torch.initial_seed())
        torch.manual_seed(0)
        stage(lambda _: torch.ones(1)).map([1])
        for call in (stage(draw), stage(draw, keep_warm=60)):
            print(call(), call(), draw(), call())
    """,
    "datasets": """
        import os, pathlib
        os.environ |= {"HF_HOME": os.path.abspath("home"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        import datasets
        datasets.Dataset.from_dict({"a": [1]}).save_to_disk("rows")
        scaled = stage(lambda: datasets.load_from_disk("rows").map(lambda row: {"b": open("factor").read()}))
        for factor in "12":
            pathlib.Path("factor").write_text(factor)
            print(scaled()[0])
            datasets.disable_caching()
    """,
    "keras": """
        import os
        os.environ["KERAS_BACKEND"] = "jax"
        import keras
        look = stage(lambda: (keras.layers.Dense(1).compute_dtype, keras.config.epsilon()), keep_warm=60)
        for policy in ("mixed_bfloat16", "float32", "float16"):
            keras.mixed_precision.set_global_policy(policy)
            print(look())
            keras.config.set_epsilon(1e-3)
    """,
    "gin": """
        import gin, work
        @gin.configurable
        class Model:
            def __init__(self, width=1):
                self.width = width
        @stage
        @gin.configurable
        def build(model=None, steps=0):
            return model.width, steps, work.train()
        gin.constant("STEPS", 7)
        gin.parse_config("RATE = 5\\ntrain.rate = %RATE\\nfine/train.rate = 6\\nModel.width = 3\\n"
                         "build.model = @Model()\\nbuild.steps = %STEPS")
        print(build(), stage(work.train)())
        with gin.config_scope("fine"):
            print(stage(work.train)())
        # file: work.py
        import gin
        @gin.configurable
        def train(rate=0.1):
            return rate
    """,
    "mlflow": """
        import os
        os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
        import mlflow
        mlflow.set_tracking_uri(os.path.abspath("runs"))
        for options in ({}, {"keep_warm": 60}, {"keep_warm": 60}):
            with mlflow.start_run() as run:
                stage(lambda: mlflow.log_metric("loss", 0.5), **options)()
                now = mlflow.get_run(run.info.run_id)
                print(now.data.metrics, now.info.status)
        print(len(mlflow.search_runs(output_format="list")))
    """,
    "wandb": """
        import os
        os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}
        os.environ |= dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], os.getcwd())
        import wandb
        with wandb.init(mode="offline", settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as run:
            stage(lambda: wandb.log({"loss": 0.5}))()
            run.log({"after": 1})
            print(run.summary["loss"], run.summary["after"])
        with wandb.init(mode="disabled"):
            print(stage(lambda: wandb.log({"loss": 0.5}))())
    """,
    "optuna": """
        import optuna
        objective = stage(lambda trial: trial.suggest_float("x", 0, 1))
        study = optuna.create_study(storage="sqlite:///study.db", sampler=optuna.samplers.RandomSampler(0))
        study.optimize(objective, n_trials=2)
        print([trial.params for trial in study.trials])
    """,
}
