# `make bigram`, `make mlp`, `make gpt` or `make llama` trains that lesson and samples from it.

PRESK ?= presk
PYTHON ?= python3
PROMPT ?= Mira took a green kite
TRAIN ?= --log-every 100
LESSONS := bigram mlp gpt llama

.PHONY: $(LESSONS) data clean
.DELETE_ON_ERROR:

$(LESSONS): data
	$(PRESK) train $@.psk --resume --validate out/held-out.txt --plot out/$@.svg $(TRAIN)
	$(PRESK) serve $@.psk --prompt "$(PROMPT)" --tokens 100 --temperature 0.7

data: out/stories.psk.d out/held-out.txt

out/stories.psk.d: stories.py
	mkdir -p out
	$(PYTHON) stories.py 4000 1 > out/stories.txt
	$(PRESK) data chars out/stories.txt -o out/vocab.json
	$(PRESK) data encode out/stories.txt --vocab out/vocab.json -o out/ids.txt
	$(PRESK) data lm-windows out/ids.txt --vocab 40 --seq 128 --stride 32 -o $@

out/held-out.txt: stories.py
	mkdir -p out
	$(PYTHON) stories.py 200 2 > $@

clean:
	rm -rf out
