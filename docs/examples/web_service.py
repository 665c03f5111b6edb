"""A web service whose model stays loaded between requests, and gives way to any stage that needs the GPU.

    pip install fastapi uvicorn
    uvicorn --app-dir docs/examples web_service:app

While a job such as `vacate exec -- python nightly.py` has the GPU, requests wait.
The first of them then loads the model again.
"""

import functools

from fastapi import FastAPI

import vacate

app = FastAPI()


@functools.cache
def model():
    return len  # load yours here


@vacate.stage(gpu_memory="4GiB", keep_warm=3600)
def predict(text):
    return model()(text)


@app.get("/predict")
async def answer(text: str):
    return {"prediction": await predict.aio(text)}
