# make            builds $(PROGRAM) for this machine's CPU
# make check      compares its bits with those that presk computed
# make OPENMP=    builds without threads
# make ARCH= CC=aarch64-linux-gnu-gcc RUN=qemu-aarch64 check    is for another machine

accepted = $(shell echo 'int main(void) { return 0; }' | \
	$(CC) -Werror $(1) -x c - -o .probe 2>/dev/null && echo $(1); rm -f .probe)

CFLAGS ?= -O2 -Wall -Wextra
ifeq ($(origin ARCH),undefined)
ARCH := $(call accepted,-march=native)
endif
ifeq ($(origin OPENMP),undefined)
OPENMP := $(call accepted,-fopenmp)
endif
# GCC would reorder the kernels' instructions until they no longer fit the registers.
TUNING := $(call accepted,-fno-tree-ter -fno-tree-reassoc)

# A fused multiply-add rounds once where the source rounds twice, so contraction stays off.
FLAGS = -std=c11 -ffp-contract=off -fno-math-errno -Wno-psabi $(ARCH) $(OPENMP) $(CFLAGS)
OBJECTS = $(SOURCES:.c=.o)

$(PROGRAM): $(OBJECTS) $(COMPILED)
	$(CC) $(FLAGS) $(LDFLAGS) $(OBJECTS) $(COMPILED) -o $@ -lm $(LDLIBS)

$(OBJECTS): %.o: %.c $(wildcard *.h) .flags
	$(CC) $(CPPFLAGS) $(FLAGS) $(TUNING) -c $< -o $@

# Changes when the command does, so that everything is built again.
.flags: FORCE
	@echo '$(CC) $(CPPFLAGS) $(FLAGS) $(LDFLAGS)' > .flags.new
	@cmp -s .flags.new $@ && rm .flags.new || mv .flags.new $@

check: $(PROGRAM)
	@RUN='$(RUN)' sh conformance/check.sh

clean:
	rm -f $(PROGRAM) $(OBJECTS) .flags conformance/computed*

.PHONY: check clean FORCE
