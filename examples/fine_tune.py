"""Fine-tune a pretrained model on a text file: python fine_tune.py notes.txt [MODEL]"""

import sys

import tpcc

name = sys.argv[2] if len(sys.argv) > 2 else "distilbert/distilgpt2"
model = tpcc.compile(name, dims={"B": 4, "T": 64}, lr=1e-4, warmup=5, schedule="cosine")
print(model.fit(sys.argv[1], steps=30, verbose=True)["step_loss"])
print(model.generate("You may", max_tokens=30, temperature=0.8))
model.save("tuned")
