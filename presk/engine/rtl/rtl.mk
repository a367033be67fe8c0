# `make` builds ./host, which decodes on the circuit under Verilator: ./host DIR N TOKEN...
# `make device.so` builds the five device calls as a library; `make synthesis.txt` counts cells.

VERILATOR ?= verilator
YOSYS ?= yosys
CFLAGS ?= -O2 -Wall -Wextra
SIMULATION_FLAGS ?= -O1

RUNTIME = $(shell $(VERILATOR) --getenv VERILATOR_ROOT)/include
COMPILE = $(CXX) -std=c++17 -fPIC -fno-semantic-interposition -w -I. -Imodel -I$(RUNTIME) -I$(RUNTIME)/vltstd -c
MODEL := model/cycle.o model/setup.o

host: host.o $(MODEL)
	$(CXX) -o $@ $^ -pthread

device.so: $(MODEL)
	$(CXX) -shared -Wl,-Bsymbolic -o $@ $^ -pthread

host.o: host.c device.h build.h
	$(CC) -std=c99 $(CFLAGS) -c host.c

model/Vpresk_engine.h: engine.v verilator.vlt
	rm -rf model
	$(VERILATOR) --cc --Mdir model --top-module presk_engine --x-assign fast -fno-inline \
	  -Wno-fatal -Wno-lint -Wno-UNOPTFLAT verilator.vlt engine.v

# Two units, since each pays for Verilator's headers: what runs every cycle, and what runs once.
model/cycle.o: model/Vpresk_engine.h testbench.cpp device.h build.h
	cat $$(ls model/*.cpp | grep -v -e __Slow -e __Syms) testbench.cpp > model/cycle.cc
	$(COMPILE) $(SIMULATION_FLAGS) -o $@ model/cycle.cc

model/setup.o: model/Vpresk_engine.h
	cat model/*__Slow.cpp model/*__Syms.cpp $(RUNTIME)/verilated.cpp $(RUNTIME)/verilated_dpi.cpp \
	  $(RUNTIME)/verilated_threads.cpp > model/setup.cc
	$(COMPILE) -o $@ model/setup.cc

no-latch: engine.v
	$(YOSYS) -q -p 'read_verilog engine.v; hierarchy -check -top presk_engine; proc' \
	  -p 'select -assert-none t:$$dlatch t:$$adlatch t:$$dlatchsr'

synthesis.txt: engine.v
	$(YOSYS) -q -p 'read_verilog engine.v; synth_xilinx -family xcup -noiopad -top presk_engine' \
	  -p 'select -assert-none t:LD*; tee -q -o $@ stat -tech xilinx'

clean:
	rm -rf model host host.o device.so synthesis.txt

.PHONY: no-latch clean
