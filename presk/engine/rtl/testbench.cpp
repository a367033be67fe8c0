// The five device calls on the circuit under Verilator, with a model of the card's memory.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <random>

#include "Vpresk_engine.h"
#include "build.h"
#include "device.h"

namespace {

enum Call { NONE, CONFIGURE, WRITE_TABLE, WRITE_MEMORY, RUN, READ_STORE };
// Longer writes go straight to the memory, as a card's DMA would send them.
constexpr uint32_t MOST_LINES_THROUGH_THE_PORT = 256;

struct Answer {
  uint64_t due;
  uint32_t words[DEVICE_LINE / 4];
};

struct Channel {
  CData &valid, &ready, &write, &answer_valid, &answer_ready;
  IData &line;
  VlWide<DEVICE_LINE / 4> &data, &answer;
  std::unique_ptr<unsigned char, decltype(&free)> memory{nullptr, free};
  uint32_t lines = 0;
  std::deque<Answer> answers{};
};

#define PORTS_OF(k)                                                                         \
  {top.channel##k##_valid,        top.channel##k##_ready,        top.channel##k##_write,    \
   top.channel##k##_answer_valid, top.channel##k##_answer_ready, top.channel##k##_line,     \
   top.channel##k##_data,         top.channel##k##_answer},

struct Card {
  VerilatedContext context;
  Vpresk_engine top{&context};
  Channel channels[BUILD_CHANNELS] = {BUILD_EACH_CHANNEL(PORTS_OF)};
  uint64_t now = 0;
  uint32_t stall_percent = 0;
  std::minstd_rand random;

  bool stalls() { return stall_percent && random() % 100 < stall_percent; }

  void tick() {
    for (Channel &c : channels) {
      c.ready = !stalls();
      if (c.answer_valid || c.answers.empty() || c.answers.front().due > now || stalls()) continue;
      c.answer_valid = 1;
      memcpy(c.answer.data(), c.answers.front().words, DEVICE_LINE);
    }
    top.clk = 0;
    top.eval();
    bool taken[BUILD_CHANNELS];
    for (int k = 0; k < BUILD_CHANNELS; k++) {
      Channel &c = channels[k];
      taken[k] = c.answer_valid && c.answer_ready;
      if (c.valid && c.ready) serve(c);
    }
    top.clk = 1;
    top.eval();
    now++;
    for (int k = 0; k < BUILD_CHANNELS; k++) {
      if (!taken[k]) continue;
      channels[k].answers.pop_front();
      channels[k].answer_valid = 0;
    }
  }

  void serve(Channel &c) {
    if (c.line >= c.lines) {
      fprintf(stderr, "testbench: the engine asked for line %u of %u\n", c.line, c.lines);
      abort();
    }
    unsigned char *line = c.memory.get() + size_t{c.line} * DEVICE_LINE;
    if (c.write) {
      memcpy(line, c.data.data(), DEVICE_LINE);
    } else {
      c.answers.push_back({now + BUILD_LATENCY, {}});
      memcpy(c.answers.back().words, line, DEVICE_LINE);
    }
  }

  void call(Call call, uint32_t target, uint32_t context, uint32_t address, const void *data) {
    top.host_call = call;
    top.host_target = target;
    top.host_context = context;
    top.host_address = address;
    if (data) memcpy(top.host_data.data(), data, DEVICE_LINE);
    tick();
    top.host_call = NONE;
    while (!top.host_ready) tick();
  }
};

Card &card() {
  static Card only;
  return only;
}

const unsigned char *line_of(const void *data, size_t line) {
  return static_cast<const unsigned char *>(data) + line * DEVICE_LINE;
}

}  // namespace

int device_configure(const device_config *config) {
  for (int k = 0; k < BUILD_CHANNELS; k++) {
    Channel &c = card().channels[k];
    c.lines = config->channel_lines[k];
    c.memory.reset(static_cast<unsigned char *>(calloc(size_t{c.lines} + 1, DEVICE_LINE)));
    if (!c.memory) return 1;
  }
  const uint32_t settings[DEVICE_LINE / 4] = {config->knobs, config->space, config->base,
                                              config->granule_log2, config->ring_rows};
  card().top.rst = 1;
  card().tick();
  card().top.rst = 0;
  card().call(CONFIGURE, 0, 0, 0, settings);
  card().call(CONFIGURE, 1, 0, 0, config->channel_lines);
  return 0;
}

void device_write_table(uint32_t table, uint32_t context, uint32_t first, uint32_t count,
                        const void *data) {
  for (uint32_t i = 0; i < count; i++)
    card().call(WRITE_TABLE, table, context, first + i, line_of(data, i));
}

void device_write_memory(uint32_t channel, uint32_t line, uint32_t count, const void *data) {
  unsigned char *memory = card().channels[channel].memory.get();
  if (count > MOST_LINES_THROUGH_THE_PORT)
    memcpy(memory + size_t{line} * DEVICE_LINE, data, size_t{count} * DEVICE_LINE);
  else
    for (uint32_t i = 0; i < count; i++)
      card().call(WRITE_MEMORY, channel, 0, line + i, line_of(data, i));
}

void device_run(uint32_t context, uint32_t first, uint32_t count, uint32_t rows,
                device_outcome *outcome) {
  const uint32_t range[DEVICE_LINE / 4] = {first, count, rows};
  card().call(RUN, 0, context, 0, range);
  *outcome = {card().top.host_cycles, card().top.host_fault, card().top.host_word};
}

void device_read_store(uint32_t context, uint32_t first, uint32_t count, void *data) {
  for (uint32_t i = 0; i < count; i++) {
    card().call(READ_STORE, 0, context, first + i, nullptr);
    memcpy(static_cast<unsigned char *>(data) + size_t{i} * DEVICE_LINE,
           card().top.host_beat.data(), DEVICE_LINE);
  }
}

// For tests: each port refuses a request, or holds back an answer, in this share of the cycles.
extern "C" void testbench_stall(uint32_t percent, uint32_t seed) {
  card().stall_percent = std::min(percent, 99u);
  card().random.seed(seed);
}

extern "C" unsigned char *testbench_memory(uint32_t channel) {
  return card().channels[channel].memory.get();
}
