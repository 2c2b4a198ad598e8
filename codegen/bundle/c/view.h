/* A tensor where the runtime keeps it: in its type, its layout and its strides. */
#ifndef NPU_VIEW_H
#define NPU_VIEW_H

#include "constants.h"

typedef struct {
    void *data;
    npu_type type;
    float scale; /* A value is (stored - zero_point) * scale. */
    int zero_point;
    int normalizes; /* The runtime applies mean and std to what is written here. */

    /* Unless it is strided, the elements lie in ONNX's order. Steps count elements. Along
     * `lane_axis`, `lanes` neighbours lie side by side, and the step leads to the next such. */
    int is_strided, lane_axis;
    size_t sizes[4], steps[4], lanes;
} npu_view;

size_t npu_type_size(npu_type type);
npu_view npu_plain_view(void *data, npu_type type);

/* Where element `index` of the ONNX tensor lies. */
size_t npu_offset(const npu_view *view, size_t index);
double npu_load(const npu_view *view, size_t offset);
/* Rounds and saturates. */
void npu_store(const npu_view *view, size_t offset, double value);

static inline float npu_value(const npu_view *view, size_t index)
{
    return (float)npu_load(view, npu_offset(view, index));
}

/* A field with the places of its rows and columns worked out, so that it is quick to search. */
typedef struct {
    const npu_view *view;
    npu_field field;
    int count;
    uint32_t *rows; /* NULL if a place is not the sum of its row's and its column's. */
    int32_t *columns;
    int rows_touch, *runs; /* runs[j] columns from j on lie side by side. */
} npu_table;

int npu_table_open(npu_table *table, const npu_view *view, npu_field field, int count);
void npu_table_close(npu_table *table);
/* Marks each row that may hold a value above `limit`, without dequantising any. */
void npu_table_mark(const npu_table *table, float limit, uint8_t *marks);
/* The first column with the row's greatest value, but for the column `skipped`. */
int npu_table_best(const npu_table *table, int row, int skipped);

static inline float npu_cell(const npu_view *views, const npu_field *field, int row, int column)
{
    size_t index = field->start + (size_t)row * field->row + (size_t)column * field->column;
    return npu_value(&views[field->output], index);
}

#endif
