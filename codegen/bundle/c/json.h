/* Writing JSON into a buffer, in the manner of snprintf: `length` counts what would not fit too. */
#ifndef NPU_JSON_H
#define NPU_JSON_H

#include <stddef.h>

typedef struct {
    char *text;
    size_t room, length;
} npu_writer;

void npu_put(npu_writer *writer, const char *text);
/* These write `before` as it is, and then the value. */
void npu_put_string(npu_writer *writer, const char *before, const char *value);
void npu_put_number(npu_writer *writer, const char *before, double value);

#endif
