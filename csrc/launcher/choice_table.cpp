#include "launcher/choice_table.h"

#include <cstring>

namespace tc {
namespace {

void apply(const TcPatch& patch, int64_t value, Program& program) {
  const size_t part = patch.part, position = patch.position;
  if (part < program.buffers.size()) {
    Buffer& buffer = program.buffers[part];
    const size_t rank = buffer.sizes.size();
    (position < rank ? buffer.sizes[position] : buffer.strides[position - rank]) = value;
  } else {
    // Every host of a GPU is little-endian.
    std::memcpy(&program.steps[part - program.buffers.size()].arguments[position], &value,
                patch.bytes);
  }
}

}  // namespace

Selector* ChoiceTable::find(const int64_t* axes) {
  for (Selector& selector : selectors_) {
    if (!selector.tape.run(axes, values_)) continue;
    size_class_.clear();
    for (const int32_t output : selector.outputs) {
      const int64_t size = values_[output];
      size_class_ += bytes_of(&size, 1);
    }
    return &selector;
  }
  return nullptr;
}

bool ChoiceTable::bind(const int64_t* axes, Program* program) {
  const std::lock_guard lock(mutex_);
  Selector* selector = find(axes);
  if (!selector) return false;
  const auto tactic = selector->tactic_by_class.find(size_class_);
  if (tactic == selector->tactic_by_class.end()) return false;
  for (const Template& traced : selector->templates_by_tactic[tactic->second]) {
    if (!traced.tape.run(axes, values_)) continue;
    if (program) {
      *program = traced.program;
      for (const TcPatch& patch : traced.patches) apply(patch, values_[patch.value], *program);
    }
    return true;
  }
  return false;
}

int64_t ChoiceTable::select(const int64_t* axes, int64_t* size_class) {
  const std::lock_guard lock(mutex_);
  const Selector* selector = find(axes);
  if (!selector) return -1;
  std::memcpy(size_class, size_class_.data(), size_class_.size());
  return selector->number;
}

void ChoiceTable::add(Selector selector) {
  const std::lock_guard lock(mutex_);
  selectors_.push_back(std::move(selector));
}

void ChoiceTable::assign(const int64_t* axes, int64_t tactic) {
  const std::lock_guard lock(mutex_);
  if (Selector* selector = find(axes)) selector->tactic_by_class[size_class_] = tactic;
}

void ChoiceTable::add(const int64_t* axes, int64_t tactic, Template traced) {
  const std::lock_guard lock(mutex_);
  if (Selector* selector = find(axes)) {
    selector->templates_by_tactic[tactic].push_back(std::move(traced));
  }
}

std::shared_ptr<ChoiceTable> ChoiceTables::find(std::string_view form) {
  const std::lock_guard lock(mutex_);
  const auto found = tables_.find(std::string(form));
  return found == tables_.end() ? nullptr : found->second;
}

void ChoiceTables::put(std::string_view form, std::shared_ptr<ChoiceTable> table) {
  const std::lock_guard lock(mutex_);
  if (table) {
    tables_[std::string(form)] = std::move(table);
  } else {
    tables_.erase(std::string(form));
  }
}

}  // namespace tc

// Python's share of a table. A call on another thread may hold one too.
using Handle = std::shared_ptr<tc::ChoiceTable>;

TC_EXPORT Handle* tc_new_table() { return new Handle(std::make_shared<tc::ChoiceTable>()); }

TC_EXPORT void tc_delete_table(Handle* table) { delete table; }

TC_EXPORT void tc_put_table(tc::ChoiceTables* tables, const int64_t* form, int64_t length,
                            Handle* table) {
  tables->put(tc::bytes_of(form, length), table ? *table : nullptr);
}

TC_EXPORT int64_t tc_select(Handle* table, const int64_t* axes, int64_t* size_class) {
  return (*table)->select(axes, size_class);
}

TC_EXPORT void tc_assign(Handle* table, const int64_t* axes, int64_t tactic) {
  (*table)->assign(axes, tactic);
}

TC_EXPORT bool tc_bind(Handle* table, const int64_t* axes, tc::Program* program) {
  return (*table)->bind(axes, program);
}

// Starts a selector or a template with its tape. A template's program is the one returned.
TC_EXPORT tc::Program* tc_draft(Handle* table, const TcInstruction* code, int64_t length,
                                const double* constants, int64_t count) {
  (*table)->draft = {{{code, code + length}, {constants, constants + count}}, {}, {}};
  return &(*table)->draft.program;
}

TC_EXPORT void tc_add_selector(Handle* table, int64_t number, const int32_t* outputs,
                               int64_t count) {
  (*table)->add({number, std::move((*table)->draft.tape), {outputs, outputs + count}, {}, {}});
}

TC_EXPORT void tc_add_template(Handle* table, const int64_t* axes, int64_t tactic,
                               const TcPatch* patches, int64_t count) {
  (*table)->draft.patches.assign(patches, patches + count);
  (*table)->add(axes, tactic, std::move((*table)->draft));
}
