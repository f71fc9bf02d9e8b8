# A task for lm-eval-harness, on rows of question, chosen and rejected. It counts how often the chosen reply is the likelier.
task: prefers
dataset_path: json
dataset_kwargs: {data_files: {test: data/test.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: "{{ [chosen, rejected] }}"
doc_to_target: 0
target_delimiter: ""
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
