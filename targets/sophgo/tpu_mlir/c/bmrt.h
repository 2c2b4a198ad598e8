/* The calls of BMRuntime and BMLib that are used, declared so that no SDK is needed. */
#ifndef NPU_BMRT_H
#define NPU_BMRT_H

#include <stdbool.h>
#include <stddef.h>

enum {
    TPU_FLOAT32,
    TPU_FLOAT16,
    TPU_INT8,
    TPU_UINT8,
    TPU_INT16,
    TPU_UINT16,
    TPU_INT32,
    TPU_UINT32,
    TPU_BFLOAT16
};

typedef struct {
    int num_dims, dims[8];
} tpu_shape_t;

typedef struct {
    struct {
        unsigned long address;
        unsigned more[2];
    } u;
    unsigned flags, size;
} tpu_device_mem_t;

typedef struct {
    int dtype;
    tpu_shape_t shape;
    tpu_device_mem_t device_mem;
    int st_mode;
} tpu_tensor_t;

/* Releases differ in the length of these two. So only what they all begin with is declared, and
 * no stage is read but the first. */
typedef struct {
    tpu_shape_t *input_shapes, *output_shapes;
} tpu_stage_info_t;

typedef struct {
    const char *name;
    bool is_dynamic;
    int input_num;
    const char **input_names;
    int *input_dtypes;
    float *input_scales;
    int output_num;
    const char **output_names;
    int *output_dtypes;
    float *output_scales;
    int stage_num;
    tpu_stage_info_t *stages;
    size_t *max_input_bytes, *max_output_bytes;
    int *input_zero_point, *output_zero_point;
} tpu_net_info_t;

typedef struct {
    void *(*bmrt_create)(void *device);
    void (*bmrt_destroy)(void *runtime);
    bool (*bmrt_load_bmodel)(void *runtime, const char *path);
    void (*bmrt_get_network_names)(void *runtime, const char ***names);
    const tpu_net_info_t *(*bmrt_get_network_info)(void *runtime, const char *name);
    bool (*bmrt_launch_tensor_ex)(void *runtime, const char *name, const tpu_tensor_t *inputs, int,
                                  tpu_tensor_t *outputs, int, bool our_memory, bool our_layout);
    bool (*bmrt_launch_tensor_multi_cores)(void *runtime, const char *name,
                                           const tpu_tensor_t *inputs, int, tpu_tensor_t *outputs,
                                           int, bool our_memory, bool our_layout, const int *cores,
                                           int);
    int (*bm_dev_request)(void **device, int number);
    void (*bm_dev_free)(void *device);
    int (*bm_malloc_device_byte)(void *device, tpu_device_mem_t *, unsigned size);
    void (*bm_free_device)(void *device, tpu_device_mem_t);
    int (*bm_mem_mmap_device_mem)(void *device, tpu_device_mem_t *, unsigned long long *address);
    int (*bm_mem_unmap_device_mem)(void *device, void *address, int size);
    int (*bm_mem_flush_device_mem)(void *device, tpu_device_mem_t *);
    int (*bm_mem_invalidate_device_mem)(void *device, tpu_device_mem_t *);
    int (*bm_memcpy_s2d_partial)(void *device, tpu_device_mem_t, void *source, unsigned size);
    int (*bm_memcpy_d2s_partial)(void *device, void *target, tpu_device_mem_t, unsigned size);
    int (*bm_thread_sync)(void *device);
    int (*bm_thread_sync_from_core)(void *device, int core);
    int (*bm_get_misc_info)(void *device, void *facts);
    int (*bm_get_clk_tpu_freq)(void *device, int *megahertz);
} tpu_calls;

#endif
