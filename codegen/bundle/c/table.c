/* Searching a table of scores as the runtime stores it, so that only the winners are dequantised.
 *
 * A key is a stored element as a whole number that sorts as the element's value does.
 */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

#define WHOLE_KEY(bits) (bits)
/* A float is a sign and a size. These are their own inverses. */
#define HALF_KEY(bits) (int16_t)((bits) ^ ((bits) >> 15 & 0x7fff))
#define FLOAT_KEY(bits) ((bits) ^ ((bits) >> 31 & 0x7fffffff))

/* `mark` has one loop for each way that a table can lie, so that compilers vectorise both. */
#define SEARCHES(name, type, KEY)                                                                  \
    static void mark_##name(const npu_table *table, int32_t least_key, uint8_t *restrict marks)    \
    {                                                                                              \
        const type *data = table->view->data, least = (type)least_key;                             \
        const int count = table->count, width = table->field.width;                                \
        for (int j = 0; table->rows_touch && j < width; j++) {                                     \
            const type *restrict column = data + table->rows[0] + table->columns[j];               \
            for (int i = 0; i < count; i++)                                                        \
                marks[i] |= KEY(column[i]) >= least;                                               \
        }                                                                                          \
        for (int i = 0; !table->rows_touch && i < count; i++) {                                    \
            type found = 0;                                                                        \
            for (int j = 0; j < width; j += table->runs[j]) {                                      \
                const type *run = data + table->rows[i] + table->columns[j];                       \
                for (int k = 0, length = table->runs[j]; k < length; k++)                          \
                    found |= KEY(run[k]) >= least;                                                 \
            }                                                                                      \
            marks[i] = found != 0;                                                                 \
        }                                                                                          \
    }                                                                                              \
    static int best_##name(const npu_table *table, int row, int skipped)                           \
    {                                                                                              \
        const type *data = (const type *)table->view->data + table->rows[row];                     \
        int best = skipped == 0;                                                                   \
        type most = KEY(data[table->columns[best]]);                                               \
        for (int j = best + 1; j < table->field.width; j++) {                                      \
            type key = KEY(data[table->columns[j]]);                                               \
            if (key > most && j != skipped) {                                                      \
                most = key;                                                                        \
                best = j;                                                                          \
            }                                                                                      \
        }                                                                                          \
        return best;                                                                               \
    }                                                                                              \
    static double value_##name(npu_view view, int32_t key)                                         \
    {                                                                                              \
        union {                                                                                    \
            type bits;                                                                             \
            float number;                                                                          \
        } stored = {(type)KEY((type)key)};                                                         \
        view.data = &stored;                                                                       \
        return npu_load(&view, 0);                                                                 \
    }

SEARCHES(int8, int8_t, WHOLE_KEY)
SEARCHES(uint8, uint8_t, WHOLE_KEY)
SEARCHES(int16, int16_t, WHOLE_KEY)
SEARCHES(half, int16_t, HALF_KEY)
SEARCHES(single, int32_t, FLOAT_KEY)

typedef struct {
    void (*mark)(const npu_table *, int32_t, uint8_t *);
    int (*best)(const npu_table *, int, int);
    double (*value)(npu_view, int32_t);
    int32_t low, high; /* The keys of numbers. */
} searches;

static const searches BY_TYPE[NPU_INT64 + 1] = {
    [NPU_INT8] = {mark_int8, best_int8, value_int8, -128, 127},
    [NPU_UINT8] = {mark_uint8, best_uint8, value_uint8, 0, 255},
    [NPU_INT16] = {mark_int16, best_int16, value_int16, -32768, 32767},
    [NPU_FLOAT16] = {mark_half, best_half, value_half, -0x7c01, 0x7c00},
    [NPU_BFLOAT16] = {mark_half, best_half, value_half, -0x7f81, 0x7f80},
    [NPU_FLOAT32] = {mark_single, best_single, value_single, -0x7f800001, 0x7f800000},
};

static size_t place(const npu_table *table, int row, int column)
{
    const npu_field *field = &table->field;
    size_t index = field->start + (size_t)row * field->row + (size_t)column * field->column;
    return npu_offset(table->view, index);
}

static int places_add_up(const npu_table *table)
{
    for (int i = 0; table->view->is_strided && i < table->count; i++)
        for (int j = 0; j < table->field.width; j++)
            if ((int64_t)place(table, i, j) != (int64_t)table->rows[i] + table->columns[j])
                return 0;
    return 1;
}

int npu_table_open(npu_table *table, const npu_view *view, npu_field field, int count)
{
    *table = (npu_table){.view = view, .field = field, .count = count, .rows_touch = 1};
    if (!field.width || !count || !BY_TYPE[view->type].mark)
        return 0;
    table->rows = npu_allocate(count, sizeof *table->rows);
    table->columns = npu_allocate(field.width, sizeof *table->columns);
    table->runs = npu_allocate(field.width, sizeof *table->runs);
    if (!table->rows || !table->columns || !table->runs)
        return -1;
    for (int i = 0; i < count; i++) {
        table->rows[i] = (uint32_t)place(table, i, 0);
        table->rows_touch &= table->rows[i] == table->rows[0] + (uint32_t)i;
    }
    for (int j = field.width - 1; j >= 0; j--) {
        table->columns[j] = (int32_t)((int64_t)place(table, 0, j) - table->rows[0]);
        int touches = j + 1 < field.width && table->columns[j + 1] == table->columns[j] + 1;
        table->runs[j] = touches ? table->runs[j + 1] + 1 : 1;
    }
    if (!places_add_up(table))
        npu_table_close(table);
    return 0;
}

void npu_table_close(npu_table *table)
{
    free(table->rows);
    free(table->columns);
    free(table->runs);
    table->rows = NULL;
    table->columns = NULL;
    table->runs = NULL;
}

void npu_table_mark(const npu_table *table, float limit, uint8_t *marks)
{
    memset(marks, !table->rows, (size_t)table->count);
    if (!table->rows)
        return;
    const searches *search = &BY_TYPE[table->view->type];
    int64_t low = search->low, high = search->high;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (search->value(*table->view, (int32_t)middle) > limit)
            high = middle;
        else
            low = middle + 1;
    }
    search->mark(table, (int32_t)low, marks);
}

int npu_table_best(const npu_table *table, int row, int skipped)
{
    if (table->rows)
        return BY_TYPE[table->view->type].best(table, row, skipped);
    int best = skipped == 0;
    double most = npu_load(table->view, place(table, row, best));
    for (int j = best + 1; j < table->field.width; j++) {
        double value = npu_load(table->view, place(table, row, j));
        if (value > most && j != skipped) {
            most = value;
            best = j;
        }
    }
    return best;
}
