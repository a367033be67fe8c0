/* The five calls by which a host drives the engine. A driver for a card implements them. */
#ifndef PRESK_DEVICE_H
#define PRESK_DEVICE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The bytes of a line of memory, a beat of the store and an entry of a table. */
#define DEVICE_LINE 64
#define DEVICE_MOST_CHANNELS 16

struct device_config {
  uint32_t knobs, space, base, granule_log2, ring_rows;
  uint32_t channel_lines[DEVICE_MOST_CHANNELS];
};

enum device_fault { DEVICE_NO_FAULT, DEVICE_BAD_CODE, DEVICE_BAD_ADDRESS, DEVICE_NOT_FINITE };

struct device_outcome {
  uint64_t cycles;
  uint32_t fault, word; /* An enum device_fault, and the job that raised it. */
};

/* Returns 0 unless the card cannot be opened. */
int device_configure(const struct device_config *config);
/* Counts are in lines, and data is little-endian. The rows (table 1) and the store (table 6)
 * belong to `context`; the other tables are shared. */
void device_write_table(uint32_t table, uint32_t context, uint32_t first, uint32_t count,
                        const void *data);
void device_write_memory(uint32_t channel, uint32_t line, uint32_t count, const void *data);
void device_run(uint32_t context, uint32_t first, uint32_t count, uint32_t rows,
                struct device_outcome *outcome);
void device_read_store(uint32_t context, uint32_t first, uint32_t count, void *data);

#ifdef __cplusplus
}
#endif
#endif
