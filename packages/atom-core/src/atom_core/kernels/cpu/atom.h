// The C boundary of the CPU kernels, declared once: csrc/ is compiled against this file, and native.py reads it with
// cffi, which takes no preprocessor lines. kernels/interface.py says what each op computes.

typedef enum {
  ATOM_ABSENT,  // an optional tensor that was not given
  ATOM_FLOAT32,
  ATOM_BFLOAT16,
  ATOM_FLOAT16,
  ATOM_INT32,
  ATOM_INT64,
  ATOM_UINT8,
  ATOM_INT8,
  ATOM_FLOAT8,  // E4M3, only for caches
} AtomDType;

// A view of the caller's memory. Strides count items.
typedef struct {
  char* data;
  AtomDType dtype;
  int64_t item_size;
  int64_t rank;
  int64_t shape[4];
  int64_t stride[4];
} AtomTensor;

// A row of kernels/encodings.py. csrc/matmul/encodings.h lists those that the kernels are compiled for.
typedef enum {
  ATOM_NUMBER_PLAIN,
  ATOM_NUMBER_SIGNED,
  ATOM_NUMBER_UNSIGNED,
  ATOM_NUMBER_E4M3,
  ATOM_NUMBER_E2M1,
  ATOM_NUMBER_NONLINEAR,
} AtomNumber;

typedef struct {
  char name[32];
  AtomNumber number_format;
  int32_t bits;
  int32_t offset;
  int8_t levels[16];
} AtomEncoding;

// The fields of kernels/matrix.py.
typedef struct {
  AtomTensor weight;
  AtomTensor bias;
  AtomTensor scales;
  AtomTensor zeros;
  AtomEncoding encoding;
  int64_t columns;
  int64_t block_rows;
  int64_t block_columns;
  int64_t first_row;
  AtomTensor packed;
  AtomTensor mins;
  AtomTensor super_scales;
  AtomTensor super_mins;
  int64_t super_columns;
  AtomTensor order;
  AtomTensor codebook;
} AtomMatrix;

// The records of kernels/moe.py.
typedef enum { ATOM_SCORING_SOFTMAX, ATOM_SCORING_SIGMOID, ATOM_SCORING_SQRTSOFTPLUS } AtomScoring;

typedef struct {
  AtomScoring scoring;
  bool renormalize;
  double scale;
  int64_t num_groups;
  int64_t topk_groups;
  int64_t best_per_group;
  bool preset;
} AtomRouting;

typedef struct {
  float alpha;
  float limit;
  float up_offset;
  float cubic;
  float gate_cap;
  float up_cap;
  bool squared_relu;
} AtomActivation;

typedef struct {
  AtomMatrix gate;
  AtomMatrix up;
  AtomMatrix down;
} AtomExpert;

typedef struct {
  AtomExpert matrices;
  AtomActivation activation;
} AtomMlp;

// The record of runtime/channel.py.
typedef struct {
  AtomTensor memory;
  int descriptor;
  int64_t rank;
  int64_t num_ranks;
  double* traffic;
} AtomChannel;

// The records of kernels/arguments.py, and of the families' custom ops.
typedef struct {
  int64_t size;
  int64_t num_local;
} AtomKeyBlocks;

typedef struct {
  int64_t size;
  int64_t stride;
  int64_t padding;
  int64_t upscale;
} AtomWindow;

typedef struct {
  float rate;
  int64_t period;
} AtomGrowth;

typedef struct {
  AtomTensor down;
  AtomTensor up;
  float scale;
  int64_t lora;
  int64_t first_output;
  AtomTensor gains;
  AtomTensor offsets;
} AtomLowRank;

typedef struct {
  int64_t num_heads;
  int64_t kv_lora_rank;
  int64_t qk_nope_head_dim;
  int64_t qk_rope_head_dim;
  int64_t v_head_dim;
} AtomLatentShape;

typedef struct {
  AtomTensor betas;
  AtomTensor time_steps;
  AtomTensor a_log;
  AtomTensor dt_bias;
  float min_log_decay;
} AtomDeltaGates;

typedef struct {
  AtomTensor a_log;
  AtomTensor dt_bias;
  AtomTensor skip;
  float min_step;
  float max_step;
} AtomScanWeights;

typedef struct {
  AtomTensor base;
  AtomTensor scales;
  float norm_epsilon;
  float epsilon;
  int64_t sinkhorn_iters;
} AtomHyperConnectionWeights;

// The records of runtime/sampling.py. Lists that are empty are absent, and negative thinking_tokens mean no budget.
typedef struct {
  AtomTensor allowed_tokens;
  AtomTensor biased_tokens;
  AtomTensor biases;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  int64_t min_tokens;
  AtomTensor stop_tokens;
  AtomTensor bad_word_tokens;
  AtomTensor bad_word_ends;
  int64_t thinking_tokens;
  AtomTensor opening;
  AtomTensor natural_end;
  AtomTensor closing;
  float temperature;
  float min_p;
  int64_t top_k;
  double top_p;
  uint64_t seed;
  bool penalizes_prompt;
  bool bias_last;
  bool top_p_first;
  bool stops_if_forced;
} AtomSampling;

typedef struct {
  AtomTensor tokens;
  AtomTensor values;
  AtomTensor ranks;
} AtomLogprobs;

// An op, a plan, a table of experts or a request's rules. It points to its arguments, which must outlive it.
typedef struct AtomObject AtomObject;
void atom_release(AtomObject* object);

// A function that fails returns null or false, and leaves the cause for these.
typedef enum { ATOM_ERROR_ARGUMENT, ATOM_ERROR_MEMORY, ATOM_ERROR_RUNTIME } AtomErrorKind;
const char* atom_error(void);
AtomErrorKind atom_error_kind(void);

// Whether this CPU runs the build of that name. Ask the portable build, before loading another.
bool atom_cpu_runs(const char* isa);

// Runs ops in order, inside one parallel region. The work is divided for `team_size`.
bool atom_run(AtomObject** ops, int64_t num_ops, int64_t team_size, int64_t num_threads);
void atom_stop_threads(void);

// Between these two, all of the calling thread's ops share one parallel region. They may be nested.
bool atom_hold_threads(int64_t num_threads);
void atom_release_threads(void);

// Runs ops on one thread, divided as for `num_threads`. Each phase is timed as the leader's work before it, the parts
// of its prologue, and its items. The timings last until the thread's next trace.
typedef enum { ATOM_PIECE_LEADER, ATOM_PIECE_PROLOGUE, ATOM_PIECE_ITEM } AtomPiece;

typedef struct {
  AtomPiece piece;
  double seconds;
} AtomTiming;

typedef struct {
  const AtomTiming* timings;
  int64_t count;
} AtomTrace;

bool atom_trace(AtomObject** ops, int64_t num_ops, int64_t num_threads, AtomTrace* trace);

// As atom_run, with an entry for each phase. Those last until the thread's next profile.
typedef struct {
  char name[48];
  int64_t bytes;
  double leader_seconds;  // since the phase before
  double seconds;
} AtomLedgerEntry;

typedef struct {
  const AtomLedgerEntry* entries;
  int64_t count;
} AtomProfile;

bool atom_profile(AtomObject** ops, int64_t num_ops, int64_t team_size, int64_t num_threads, AtomProfile* profile);

// One trial of each of the machine's limits: bytes read, and float32 operations, in a second.
double atom_read_rate(AtomTensor memory, int64_t num_threads);
double atom_arithmetic_rate(int64_t num_threads);

// The size of a channel's memory, which must start as zeros.
int64_t atom_channel_bytes(int64_t num_ranks);

// Plans, and a layer's experts. A window or an index_topk of 0 means none.
AtomObject* atom_attention_plan(int64_t num_heads, int64_t num_kv_heads, int64_t page_size, int64_t window,
                                bool chunked, int64_t num_threads, bool rounds_activations);
AtomObject* atom_latent_plan(AtomLatentShape shape, int64_t page_size, int64_t index_topk, int64_t num_threads,
                             bool rounds_activations);
bool atom_update_plan(AtomObject* plan, AtomTensor query_starts, AtomTensor context_lens, AtomTensor page_table,
                      AtomTensor slots, AtomTensor image_spans, AtomTensor prompt_lens);
AtomObject* atom_expert_table(const AtomExpert* experts, int64_t num_experts, AtomTensor expert_map);

// A request's rules of sampling, and those of each row of a step.
AtomObject* atom_sampling_rules(AtomSampling sampling, AtomTensor token_ids, int64_t num_prompt_tokens);
AtomObject* atom_sampling_plan(void);
bool atom_update_sampling_plan(AtomObject* plan, AtomObject** rows, int64_t num_rows);

// The size of a matrix once it is repacked, or 0 if this build computes from its rows.
bool atom_packed_size(AtomMatrix matrix, int64_t* bytes);

// Ops. Each checks its shapes here, and computes in atom_run.
AtomObject* atom_embed(AtomTensor out, AtomTensor table, AtomTensor token_ids, int64_t first_id, int64_t vocab_size);
AtomObject* atom_embed_quantized(AtomTensor out, AtomMatrix table, AtomTensor token_ids, int64_t first_id,
                                 int64_t vocab_size);
AtomObject* atom_scale(AtomTensor out, AtomTensor x, float factor, AtomTensor addend);
AtomObject* atom_gated_mlp(AtomTensor out, AtomTensor x, AtomMlp mlp, AtomTensor token_loras,
                           const AtomLowRank* updates, int64_t num_updates);
AtomObject* atom_linear(AtomTensor out, AtomTensor x, const AtomMatrix* matrices, int64_t num_matrices);
AtomObject* atom_add_low_rank(AtomTensor out, AtomTensor x, AtomTensor token_loras, const AtomLowRank* updates,
                              int64_t num_updates);
AtomObject* atom_replace_rows(AtomTensor out, AtomTensor source, AtomTensor token_loras, int64_t lora, AtomTensor rows,
                              AtomTensor columns);
AtomObject* atom_quantize(AtomTensor values, AtomTensor scales, AtomTensor weight, AtomEncoding encoding,
                          AtomTensor importance);
AtomObject* atom_repack(AtomMatrix matrix);  // writes matrix.packed
AtomObject* atom_select_bits(AtomTensor out, AtomTensor rows, AtomTensor moves);
AtomObject* atom_rms_norm(AtomTensor out, AtomTensor x, AtomTensor weight, float epsilon, AtomTensor residual,
                          float x_scale);
AtomObject* atom_layer_norm(AtomTensor out, AtomTensor x, AtomTensor weight, AtomTensor bias, float epsilon);
AtomObject* atom_rope_angles(AtomTensor out, AtomTensor positions, AtomTensor frequencies, float scale, AtomTensor axes,
                             int64_t offset, AtomGrowth growth);
AtomObject* atom_rope(AtomTensor x, AtomTensor cos_sin, bool interleaved);
AtomObject* atom_gated_activation(AtomTensor out, AtomTensor gate, AtomTensor up, AtomActivation activation);
AtomObject* atom_gelu(AtomTensor x, bool by_tanh);
AtomObject* atom_sigmoid_gate(AtomTensor x, AtomTensor gate);
AtomObject* atom_multiply(AtomTensor x, AtomTensor factors);
AtomObject* atom_custom_mix_residuals(AtomTensor out, AtomTensor residuals, AtomTensor query, float epsilon);
AtomObject* atom_custom_convolve(AtomTensor out, AtomTensor x, AtomMatrix filters, AtomWindow window,
                                 AtomTensor addend);
AtomObject* atom_custom_group_norm(AtomTensor out, AtomTensor x, AtomTensor weight, AtomTensor bias, int64_t num_groups,
                                   float epsilon, bool silu);
AtomObject* atom_write_cache(AtomTensor cache, AtomTensor rows, AtomObject* plan);
AtomObject* atom_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values, AtomObject* plan,
                           float scale, AtomTensor sinks, float soft_cap);
AtomObject* atom_custom_block_topk(AtomTensor topk_blocks, AtomTensor queries, AtomTensor keys, AtomObject* plan,
                                   AtomKeyBlocks blocks);
AtomObject* atom_custom_block_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                                        AtomObject* plan, float scale, AtomTensor topk_blocks, int64_t block_size);
AtomObject* atom_full_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values, float scale,
                                bool rounds_activations);
AtomObject* atom_packed_attention(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                                  AtomTensor sequence_ends, float scale, int64_t window, AtomTensor distance_bias,
                                  bool rounds_activations);
AtomObject* atom_latent_attention(AtomTensor out, AtomTensor queries, AtomTensor cache, AtomMatrix kv_b_proj,
                                  AtomObject* plan, float scale, AtomTensor topk_indices);
AtomObject* atom_indexer_topk(AtomTensor topk_indices, AtomTensor queries, AtomTensor head_weights, AtomTensor keys,
                              AtomObject* plan);
AtomObject* atom_shared_key_attention(AtomTensor out, AtomTensor queries, AtomTensor recent, AtomObject* recent_plan,
                                      int64_t window, AtomTensor compressed, AtomObject* compressed_plan,
                                      AtomTensor topk_indices, float scale, AtomTensor sinks);
AtomObject* atom_compress_tokens(AtomTensor out, AtomTensor values, AtomObject* plan, AtomTensor gates,
                                 AtomTensor bias);
AtomObject* atom_route(AtomTensor topk_ids, AtomTensor topk_weights, AtomTensor logits, AtomTensor bias,
                       AtomRouting routing);
AtomObject* atom_moe(AtomTensor out, AtomTensor x, AtomTensor topk_ids, AtomTensor topk_weights, AtomObject* experts,
                     AtomActivation activation, AtomTensor shared, const AtomMlp* shared_mlp, bool rounds_intermediate,
                     AtomTensor token_loras, const AtomLowRank* updates, int64_t num_updates,
                     const AtomLowRank* shared_updates, int64_t num_shared_updates);
AtomObject* atom_causal_conv(AtomTensor x, AtomTensor filters, AtomTensor conv_state, AtomTensor segments);
AtomObject* atom_delta_rule(AtomTensor out, AtomTensor queries, AtomTensor keys, AtomTensor values,
                            AtomDeltaGates gates, AtomTensor recurrent_state, AtomTensor segments);
AtomObject* atom_custom_short_conv(AtomTensor x, AtomTensor filters, AtomTensor bias, bool silu, AtomTensor conv_state,
                                   AtomTensor segments);
AtomObject* atom_custom_selective_scan(AtomTensor out, AtomTensor x, AtomTensor b, AtomTensor c, AtomTensor time_steps,
                                       AtomTensor gates, AtomScanWeights weights, AtomTensor state,
                                       AtomTensor segments);
AtomObject* atom_hc_pre(AtomTensor out, AtomTensor mixing, AtomTensor residual, AtomTensor logits,
                        AtomHyperConnectionWeights weights);
AtomObject* atom_hc_post(AtomTensor residual, AtomTensor update, AtomTensor mixing);
AtomObject* atom_all_reduce(AtomTensor x, AtomChannel channel);
AtomObject* atom_all_gather(AtomTensor out, AtomTensor x, AtomChannel channel);
AtomObject* atom_plan_decode(AtomObject* plan, AtomTensor lengths, AtomTensor query_starts, AtomTensor page_table,
                             int64_t page_size);
AtomObject* atom_narrow_plan(AtomObject* out, AtomObject* plan, AtomTensor wanted);
AtomObject* atom_plan_state(AtomTensor segments, AtomTensor lengths, AtomTensor page_table, int64_t page_size);
AtomObject* atom_scale_logits(AtomTensor logits, float cap, float factor);
AtomObject* atom_apply_rules(AtomTensor tokens, AtomTensor scores, AtomObject* plan, AtomTensor lengths,
                             AtomTensor masks, AtomTensor banned, AtomTensor raw);
AtomObject* atom_choose(AtomTensor tokens, AtomTensor scores, AtomObject* plan, AtomTensor lengths,
                        AtomTensor tempered);
AtomObject* atom_logprobs(AtomLogprobs out, AtomTensor scores, AtomTensor tokens, AtomTensor asked, bool as_logits);

// While a mapping is guarded, a read past the end of its file gives zeros in place of SIGBUS.
typedef struct AtomMappingGuard AtomMappingGuard;
AtomMappingGuard* atom_guard_mapping(uintptr_t address, size_t bytes);
void atom_unguard_mapping(AtomMappingGuard* guard);
bool atom_mapping_has_faulted(const AtomMappingGuard* guard);
