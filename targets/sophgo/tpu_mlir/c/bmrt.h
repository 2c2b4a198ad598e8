/* The calls of BMRuntime and BMLib that are used, declared so that no SDK is needed. */
#ifndef NPU_BMRT_H
#define NPU_BMRT_H

#include <stdbool.h>
#include <stddef.h>

enum {
    SG_FLOAT32,
    SG_FLOAT16,
    SG_INT8,
    SG_UINT8,
    SG_INT16,
    SG_UINT16,
    SG_INT32,
    SG_UINT32,
    SG_BFLOAT16
};

typedef struct {
    int num_dims, dims[8];
} sg_shape_t;

typedef struct {
    struct {
        unsigned long address;
        unsigned more[2];
    } u;
    unsigned flags, size;
} sg_device_memory_t;

typedef struct {
    int dtype;
    sg_shape_t shape;
    sg_device_memory_t device_mem;
    int st_mode;
} sg_tensor_t;

/* Releases differ in the length of these two. So only what they all begin with is declared, and
 * no stage is read but the first. */
typedef struct {
    sg_shape_t *input_shapes, *output_shapes;
} sg_stage_info_t;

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
    sg_stage_info_t *stages;
    size_t *max_input_bytes, *max_output_bytes;
    int *input_zero_point, *output_zero_point;
} sg_net_info_t;

typedef struct {
    void *(*bmrt_create)(void *device);
    void (*bmrt_destroy)(void *runtime);
    bool (*bmrt_load_bmodel)(void *runtime, const char *path);
    void (*bmrt_get_network_names)(void *runtime, const char ***names);
    const sg_net_info_t *(*bmrt_get_network_info)(void *runtime, const char *name);
    bool (*bmrt_launch_tensor_ex)(void *runtime, const char *name, const sg_tensor_t *inputs, int,
                                  sg_tensor_t *outputs, int, bool our_memory, bool our_layout);
    bool (*bmrt_launch_tensor_multi_cores)(void *runtime, const char *name,
                                           const sg_tensor_t *inputs, int, sg_tensor_t *outputs,
                                           int, bool our_memory, bool our_layout, const int *cores,
                                           int);
    int (*bm_dev_request)(void **device, int number);
    void (*bm_dev_free)(void *device);
    int (*bm_malloc_device_byte)(void *device, sg_device_memory_t *, unsigned size);
    void (*bm_free_device)(void *device, sg_device_memory_t);
    int (*bm_mem_mmap_device_mem)(void *device, sg_device_memory_t *, unsigned long long *address);
    int (*bm_mem_unmap_device_mem)(void *device, void *address, int size);
    int (*bm_mem_flush_device_mem)(void *device, sg_device_memory_t *);
    int (*bm_mem_invalidate_device_mem)(void *device, sg_device_memory_t *);
    int (*bm_memcpy_s2d_partial)(void *device, sg_device_memory_t, void *source, unsigned size);
    int (*bm_memcpy_d2s_partial)(void *device, void *target, sg_device_memory_t, unsigned size);
    int (*bm_thread_sync)(void *device);
    int (*bm_thread_sync_from_core)(void *device, int core);
    int (*bm_get_misc_info)(void *device, void *facts);
    int (*bm_get_clk_tpu_freq)(void *device, int *megahertz);
} sg_calls;

#endif
